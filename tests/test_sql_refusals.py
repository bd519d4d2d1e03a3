"""What SQL refuses before it reads a row: where, and what to write instead."""

import random
import re

import pytest

import streamjoin as sj
from tests.queries import DECLARATIONS, random_query

TABLE = """CREATE TABLE t (room STRING, temperature DOUBLE, n INT, ts TIMESTAMP(3),
    other TIMESTAMP(3), device ROW<serial INT>, WATERMARK FOR ts AS ts);\n"""


# The error must point to the place of the ^.
@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("SELECT ^temperatur FROM t", "did you mean temperature?"),
        ("SELECT ^Room FROM t", "did you mean room?"),
        ("SELECT * FROM ^tt", "did you mean t?"),
        ("SELECT ^device.serail FROM t", "did you mean serial?"),
        ("SELECT ^UPPR(room) FROM t", "did you mean UPPER?"),
        ("SELECT ^room FROM t a JOIN t b ON a.n = b.n", "write a.room or b.room"),
        ("SELECT ^room + 1 FROM t", "CAST(room AS DOUBLE)"),
        ("SELECT SUM(^room) FROM t", "SUM needs a number"),
        ("SELECT * FROM t WHERE room > ^3", "CAST one"),
        ("SELECT * FROM t WHERE ^n", "needs BOOLEAN"),
        ("SELECT HOUR(^n) FROM t", "HOUR needs"),
        ("SELECT ^ts - other FROM t", "TIMESTAMPDIFF"),
        ("SELECT ^UPPER(room, 1) FROM t", "takes 1 argument"),
        ("SELECT ^n FROM t GROUP BY room", "must be in GROUP BY"),
        ("SELECT room FROM t WHERE ^COUNT(*) > 1", "HAVING"),
        ("SELECT ^MEDIAN(n) FROM t", "needs a window"),
        ("SELECT ^ARG_MAX(n, room) FROM t", "MAX_BY"),
        ("SELECT * FROM t ^MATCH_RECOGNIZE (ORDER BY ts PATTERN (A))", "LAG"),
        ("SELECT ^PROCTIME() FROM t", "use event time"),
        ("SELECT ^CURRENT_TIMESTAMP FROM t", "use event time"),
        ("CREATE TABLE p (a INT, b AS ^PROCTIME()); SELECT a FROM p", "use event time"),
        ("SELECT * FROM t ^ORDER BY n", "ROW_NUMBER"),
        ("SELECT * FROM t ^LIMIT 3", "ROW_NUMBER"),
        ("SELECT * FROM t WHERE n IN (^SELECT n FROM t)", "join it"),
        ("SELECT n FROM t INTERSECT ^SELECT n FROM t", "join"),
        ("SELECT n FROM t GROUP BY ROLLUP (^n)", "UNION ALL"),
        ("SELECT ^LEAD(n) OVER (ORDER BY ts) FROM t", "LAG"),
        ("SELECT SUM(n) OVER (ORDER BY ^other) FROM t", "here that is ts"),
        (
            "SELECT SUM(n) OVER (ORDER BY ts ROWS BETWEEN ^1 PRECEDING AND 1 FOLLOWING) FROM t",
            "CURRENT",
        ),
        ("SELECT * FROM TUMBLE(TABLE t, DESCRIPTOR(^other), INTERVAL '1' HOUR)", "here that is ts"),
        ("SELECT * FROM TUMBLE(TABLE t, DESCRIPTOR(ts), ^10)", "INTERVAL '10' SECOND"),
        ("SELECT * FROM ^SESSION(TABLE t, DESCRIPTOR(ts), INTERVAL '1' HOUR)", "GROUP BY"),
        ("SELECT REGEXP(room, ^'(?<=a)b') FROM t", "look-around"),
        ("SELECT n FROM t UNION ALL ^SELECT room FROM t", "CAST"),
        ("SELECT room FROM t WHERE room = ^'lab", "not closed"),
        ("SELECT room FROM t GROUP ^room", "cannot be read"),
        ("^DELETE FROM t", "INSERT INTO"),
    ],
)
def test_refusals(query, advice):
    with pytest.raises(sj.JobError) as refused:
        sj.sql(TABLE + query.replace("^", ""))
    assert str(refused.value).startswith(f"line 3, column {query.index('^') + 1}: ")
    assert advice in str(refused.value)


def test_a_damaged_query_is_built_or_refused():
    rng = random.Random(0)
    for seed in range(150):
        words = re.findall(r"'[^']*'|\w+|\S", random_query(seed)[0].ours)
        at = rng.randrange(len(words))
        words[at : at + rng.choice([0, 1, 1, 2])] = rng.choice([[], [rng.choice(words)]])
        try:
            sj.sql(DECLARATIONS + " ".join(words).replace("< =", "<=").replace("> =", ">="))
        except sj.JobError as error:
            assert re.match(r"line \d+, column \d+: ", str(error))
