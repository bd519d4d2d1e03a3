"""The operator that does each kind of node."""

from streamjoin.operators import arrays, reshaping, rowwise, waiting
from streamjoin.operators.base import Operator, Setup
from streamjoin.operators.functions import MapBatches, MapRows
from streamjoin.operators.join.forward import ForwardJoin
from streamjoin.operators.join.operator import Join
from streamjoin.operators.join.unmatched import MatchedRows, Unmatched
from streamjoin.operators.keyed.alerts import Alert, Presence
from streamjoin.operators.keyed.process import Process
from streamjoin.operators.keyed.signals import DropSignals, Signals
from streamjoin.operators.over import Over
from streamjoin.operators.ranking import WindowRank
from streamjoin.operators.top import Top
from streamjoin.operators.updating.join import RegularJoin
from streamjoin.operators.updating.rank import Rank
from streamjoin.operators.updating.remember import Remember
from streamjoin.operators.updating.totals import Totals
from streamjoin.operators.window.build import build as build_window
from streamjoin.plan import arrays as array_nodes
from streamjoin.plan import events, joins, keyed, over, signals, top, union, unmatched, updating
from streamjoin.plan import reshaping as shape_nodes
from streamjoin.plan import rowwise as row_nodes
from streamjoin.plan.nodes import Node


def build(node: Node, setup: Setup) -> Operator:
    match node:
        case row_nodes.Filter():
            return rowwise.Filter(node.condition, setup)
        case row_nodes.Prefilter():
            return rowwise.Prefilter(node, setup)
        case shape_nodes.JoinKey():
            return reshaping.JoinKey(node, setup)
        case shape_nodes.GroupBy():
            return reshaping.GroupBy(node, setup)
        case shape_nodes.Project():
            return reshaping.Project(node)
        case shape_nodes.Bypass():
            return reshaping.Bypass(node)
        case shape_nodes.Either():
            return reshaping.Either(node)
        case shape_nodes.AssignWindows():
            return reshaping.AssignWindows(node, setup)
        case shape_nodes.ShiftTime():
            return reshaping.ShiftTime(node, setup)
        case shape_nodes.Retime():
            return reshaping.Retime(node, setup)
        case shape_nodes.Unnest():
            return reshaping.Unnest(node)
        case shape_nodes.Call():
            return reshaping.Call(node, setup)
        case over.Over():
            return Over(node, setup)
        case over.WindowRank():
            return WindowRank(node, setup)
        case updating.Totals():
            return Totals(node, setup)
        case updating.Rank():
            return Rank(node, setup)
        case updating.RegularJoin():
            return RegularJoin(node, setup)
        case updating.Remember():
            return Remember(node, setup)
        case row_nodes.KeyBy():
            return rowwise.KeyBy(node.key, setup)
        case row_nodes.WithColumns():
            return rowwise.Compute(node, setup)
        case row_nodes.MapRows():
            return MapRows(node.function, node.key, setup)
        case row_nodes.MapBatches():
            return MapBatches(node.function, node.key, setup)
        case union.Union():
            return rowwise.Union(setup)
        case signals.Signals():
            return Signals(node, setup)
        case signals.DropSignals():
            return DropSignals()
        case events.Alert():
            return Alert(node, setup)
        case events.Presence():
            return Presence(node, setup)
        case events.Process():
            return Process(node, setup)
        case top.Top():
            return Top(node, setup)
        case keyed.DropDuplicates():
            return waiting.DropDuplicates(setup)
        case keyed.Sort():
            return waiting.Sort(node.time_as, setup)
        case keyed.Windowed():
            return build_window(node.spec, setup)
        case unmatched.MatchedRows():
            return MatchedRows(node)
        case unmatched.Unmatched():
            return Unmatched(node, setup)
        case joins.Join():
            return (Join if node.plan.window.direction == "backward" else ForwardJoin)(node, setup)
        case array_nodes.Readings():
            keys = [each.key for each in node.inputs]
            return arrays.Readings(node.names, keys, node.sensor, node.values, node.rules, setup)
        case array_nodes.Normalize():
            return arrays.Normalize(node.scales)
        case array_nodes.Merge():
            return arrays.Merge(node.merging, node.tick, setup, reduced_later=node.reduced_later)
    raise NotImplementedError(node.kind)
