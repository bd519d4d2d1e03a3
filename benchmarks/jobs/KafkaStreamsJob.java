import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.time.Instant;
import java.util.Arrays;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.EmitStrategy;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.state.WindowStore;

/**
 * Kafka Streams: {@code KafkaStreamsJob WORKLOAD BROKER OUTPUT TRAFFIC COMMIT_SECONDS}.
 *
 * <p>A message's Kafka timestamp is its event time. Between input and output a row is an array
 * of (time, value) pairs, one for each input, so that the stores hold no JSON.
 */
public final class KafkaStreamsJob {
  record Reading(String sensor, long ts, double value) {}

  record Measured(double value) {}

  record FieldReading(String sensor, String ts, Measured reading) {}

  static final ObjectMapper JSON =
      new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);
  static final ObjectReader FIELD_READINGS = JSON.readerFor(FieldReading.class);
  static final ObjectReader READINGS = JSON.readerFor(Reading.class);
  static final Serde<double[]> NUMBERS =
      Serdes.serdeFrom((topic, numbers) -> pack(numbers), (topic, bytes) -> unpack(bytes));
  static final String[] TIMES = {"a_ts", "b_ts", "c_ts"};
  static final String[] VALUES = {"a_value", "b_value", "c_value"};
  static final Duration GRACE = Duration.ofMinutes(1);
  // A window that has expired when it closes is not emitted, and the closing rows leap ahead.
  static final Duration RETENTION = Duration.ofMinutes(5);
  static boolean isField;

  static Properties settings(String broker, String name, double commitSeconds) {
    var settings = new Properties();
    settings.put("bootstrap.servers", broker);
    settings.put("application.id", name);
    settings.put("state.dir", "state");
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("commit.interval.ms", Math.round(commitSeconds * 1000));
    settings.put("producer.transaction.timeout.ms", 600_000);
    // By default closed windows are looked for once a second, and only when a row arrives.
    settings.put("__emit.interval.ms.kstreams.windowed.aggregation__", 0L);
    settings.put("num.stream.threads", 2);
    // The stores stay in RocksDB: in memory the join is slower, and the windows no faster.
    settings.put("statestore.cache.max.bytes", 100_000_000);
    settings.put("producer.batch.size", 262_144);
    settings.put("producer.linger.ms", 20);
    settings.put("enable.metrics.push", false);
    return settings;
  }

  public static void main(String[] arguments) {
    isField = arguments[3].equals("field");
    var builder = new StreamsBuilder();
    var a = read(builder, "a");
    var results =
        switch (arguments[0]) {
          case "join" -> join(a, read(builder, "b")).mapValues(KafkaStreamsJob::joined);
          case "join3" ->
              join(join(a, read(builder, "b")), read(builder, "c"))
                  .filter((sensor, row) -> latest(row) - earliest(row) <= 500)
                  .mapValues(KafkaStreamsJob::joined);
          case "window" -> windows(a);
          default -> windows(join(a, read(builder, "b")));
        };
    results
        .mapValues(KafkaStreamsJob::encode)
        .to(arguments[2], Produced.with(Serdes.String(), Serdes.ByteArray()));
    var settings = settings(arguments[1], arguments[2], Double.parseDouble(arguments[4]));
    var streams = new KafkaStreams(builder.build(), settings);
    streams.setStateListener(
        (state, previous) -> {
          if (state == KafkaStreams.State.ERROR) Runtime.getRuntime().halt(1);
        });
    streams.start();
  }

  static KStream<String, double[]> read(StreamsBuilder builder, String topic) {
    return builder
        .stream(topic, Consumed.with(Serdes.String(), Serdes.ByteArray()))
        .mapValues(KafkaStreamsJob::decode);
  }

  static KStream<String, double[]> join(
      KStream<String, double[]> left, KStream<String, double[]> right) {
    return left.join(
        right,
        (row, other) -> {
          var both = Arrays.copyOf(row, row.length + other.length);
          System.arraycopy(other, 0, both, row.length, other.length);
          return both;
        },
        JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMillis(500), GRACE),
        StreamJoined.with(Serdes.String(), NUMBERS, NUMBERS));
  }

  /** Aggregates the first input's value as (count, sum, min, max). */
  static KStream<String, ObjectNode> windows(KStream<String, double[]> rows) {
    return rows.groupByKey(Grouped.with(Serdes.String(), NUMBERS))
        .windowedBy(
            TimeWindows.ofSizeAndGrace(Duration.ofSeconds(60), GRACE)
                .advanceBy(Duration.ofSeconds(10)))
        .emitStrategy(EmitStrategy.onWindowClose())
        .aggregate(
            () -> new double[] {0, 0, Double.POSITIVE_INFINITY, Double.NEGATIVE_INFINITY},
            (sensor, row, totals) ->
                new double[] {
                  totals[0] + 1,
                  totals[1] + row[1],
                  Math.min(totals[2], row[1]),
                  Math.max(totals[3], row[1])
                },
            Materialized.<String, double[], WindowStore<Bytes, byte[]>>with(
                    Serdes.String(), NUMBERS)
                .withRetention(RETENTION))
        .toStream()
        .map(
            (window, totals) ->
                KeyValue.pair(
                    window.key(),
                    JSON.createObjectNode()
                        .put("sensor", window.key())
                        .<ObjectNode>set("window_start", time(window.window().start()))
                        .<ObjectNode>set("window_end", time(window.window().end()))
                        .put("count", (long) totals[0])
                        .put("value_mean", totals[1] / totals[0])
                        .put("value_min", totals[2])
                        .put("value_max", totals[3])));
  }

  static ObjectNode joined(String sensor, double[] row) {
    ObjectNode result = JSON.createObjectNode().put("sensor", sensor).set("ts", time(latest(row)));
    for (int input = 0; input < row.length / 2; input++) {
      result.set(TIMES[input], time((long) row[2 * input]));
      result.put(VALUES[input], row[2 * input + 1]);
    }
    return result;
  }

  /** In the form of the input's times. */
  static JsonNode time(long time) {
    var nodes = JSON.getNodeFactory();
    return isField ? nodes.textNode(Instant.ofEpochMilli(time).toString()) : nodes.numberNode(time);
  }

  static long latest(double[] row) {
    double latest = row[0];
    for (int place = 2; place < row.length; place += 2) latest = Math.max(latest, row[place]);
    return (long) latest;
  }

  static long earliest(double[] row) {
    double earliest = row[0];
    for (int place = 2; place < row.length; place += 2) earliest = Math.min(earliest, row[place]);
    return (long) earliest;
  }

  static double[] decode(byte[] message) {
    try {
      if (isField) {
        FieldReading row = FIELD_READINGS.readValue(message);
        return new double[] {Instant.parse(row.ts()).toEpochMilli(), row.reading().value()};
      }
      Reading reading = READINGS.readValue(message);
      return new double[] {reading.ts(), reading.value()};
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  static byte[] encode(ObjectNode result) {
    try {
      return JSON.writeValueAsBytes(result);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  static byte[] pack(double[] numbers) {
    if (numbers == null) return null;
    var bytes = ByteBuffer.allocate(Double.BYTES * numbers.length);
    bytes.asDoubleBuffer().put(numbers);
    return bytes.array();
  }

  static double[] unpack(byte[] bytes) {
    if (bytes == null) return null;
    var numbers = new double[bytes.length / Double.BYTES];
    ByteBuffer.wrap(bytes).asDoubleBuffer().get(numbers);
    return numbers;
  }
}
