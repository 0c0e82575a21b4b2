import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;

/**
 * A Kafka Streams app that counts words, exactly once, and writes every count that a word reaches.
 * It has a repartition topic, a RocksDB store and the store's compacted changelog.
 *
 * <p>Arguments: BROKERS SOURCE TARGET STATE_DIRECTORY. It stops when its input ends.
 */
final class Counter {
  private Counter() {}

  public static void main(String[] args) throws Exception {
    var config = new Properties();
    config.put("bootstrap.servers", args[0]);
    config.put("state.dir", args[3]);
    config.put("application.id", "counter");
    config.put("processing.guarantee", "exactly_once_v2");
    config.put("default.key.serde", Serdes.StringSerde.class);
    config.put("default.value.serde", Serdes.StringSerde.class);
    config.put("statestore.cache.max.bytes", 0);
    config.put("repartition.purge.interval.ms", 1000);
    // So that a restart need not wait for the session of the run that was killed.
    config.put("group.instance.id", "only");

    var builder = new StreamsBuilder();
    builder.<String, String>stream(args[1])
        .groupBy((key, word) -> word)
        .count(Materialized.as("counts"))
        .toStream()
        .mapValues(count -> count.toString())
        .to(args[2]);
    try (var streams = new KafkaStreams(builder.build(), config)) {
      streams.setUncaughtExceptionHandler(error -> {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
        return null;
      });
      streams.start();
      System.in.readAllBytes();
    }
  }
}
