import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The `transact` mode of ../README.md, as a member of the consumer protocol. */
record Copier(
    KafkaConsumer<String, String> consumer,
    KafkaProducer<String, String> producer,
    String source,
    String target) {

  static void serve(Map<String, Object> config, String source, String target, String name)
      throws Exception {
    var reading = new HashMap<>(config);
    reading.put("group.id", target);
    reading.put("group.protocol", "consumer");
    reading.put("auto.offset.reset", "earliest");
    reading.put("enable.auto.commit", false);
    reading.put("max.poll.records", 1);
    config.put("transactional.id", name);
    var in = new StringDeserializer();
    var out = new StringSerializer();
    try (var consumer = new KafkaConsumer<>(reading, in, in);
        var producer = new KafkaProducer<>(config, out, out)) {
      var copier = new Copier(consumer, producer, source, target);
      for (String line; (line = Client.INPUT.readLine()) != null; ) {
        try {
          copier.run(line.split(" "));
          Client.say("ok");
        } catch (KafkaException error) {
          error.printStackTrace();
          Client.say("error", Errors.forException(error).code());
        }
      }
    }
  }

  private void run(String[] words) {
    switch (words[0]) {
      case "init" -> producer.initTransactions();
      case "begin" -> producer.beginTransaction();
      case "copy" -> copy(Integer.parseInt(words[1]));
      case "commit" -> producer.commitTransaction();
      case "abort" -> {
        producer.abortTransaction();
        consumer.committed(consumer.assignment()).forEach(consumer::seek);
      }
      default -> throw new IllegalArgumentException("unknown command " + words[0]);
    }
  }

  private void copy(int count) {
    if (consumer.subscription().isEmpty()) {
      consumer.subscribe(List.of(source));
    }
    var reached = new HashMap<TopicPartition, OffsetAndMetadata>();
    while (count > 0) {
      var records = consumer.poll(Duration.ofMillis(100));
      for (var record : records) {
        var copy = new ProducerRecord<>(target, record.value(), record.value());
        copy.headers().add("trace", "copy".getBytes(StandardCharsets.UTF_8));
        producer.send(copy);
      }
      reached.putAll(records.nextOffsets());
      count -= records.count();
    }
    producer.flush();
    producer.sendOffsetsToTransaction(reached, consumer.groupMetadata());
  }
}
