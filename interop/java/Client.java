import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.apache.kafka.common.security.scram.ScramLoginModule;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's Java client behind the line protocol of ../README.md. */
final class Client {
  private static final String REMOTE = "remote:";
  static final BufferedReader INPUT =
      new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));

  private Client() {}

  public static void main(String[] args) throws Exception {
    var config = new HashMap<String, Object>(Map.of("bootstrap.servers", args[1]));
    config.putAll(login(System.getenv()));
    switch (args[0]) {
      case "produce" -> produce(config, args[2]);
      case "consume" -> consume(config, args[2], args[3], args[4], args[5], args[6]);
      case "transact" -> Copier.serve(config, args[2], args[3], args[4]);
      default -> administer(config);
    }
  }

  private static Map<String, String> login(Map<String, String> env) {
    if (!env.containsKey("KAFKA_CA")) {
      return Map.of();
    }
    var jaas = "%s required username=\"%s\" password=\"%s\";".formatted(
        ScramLoginModule.class.getName(), env.get("KAFKA_USER"), env.get("KAFKA_PASSWORD"));
    return Map.of(
        "security.protocol", "SASL_SSL",
        "ssl.truststore.type", "PEM",
        "ssl.truststore.location", env.get("KAFKA_CA"),
        "sasl.mechanism", env.get("KAFKA_MECHANISM"),
        "sasl.jaas.config", jaas);
  }

  static void say(Object... words) {
    var line = Stream.of(words).map(String::valueOf).collect(Collectors.joining(" ", "", "\n"));
    System.out.writeBytes(line.getBytes(StandardCharsets.UTF_8));
    System.out.flush();
  }

  /** The producer is idempotent by default. */
  private static void produce(Map<String, Object> config, String topic) throws Exception {
    var producers = new HashMap<String, KafkaProducer<String, String>>();
    for (String line; (line = INPUT.readLine()) != null; ) {
      var words = line.split(" ");
      var producer = producers.computeIfAbsent(words[0], codec -> {
        config.put("compression.type", codec);
        return new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
      });
      var record = new ProducerRecord<>(topic, words[1], words[2]);
      record.headers().add("trace", words[0].getBytes(StandardCharsets.UTF_8));
      producer.send(record, (at, error) -> {
        if (error != null) {
          error.printStackTrace();
          Runtime.getRuntime().halt(1);
        }
        say(at.partition(), at.offset(), record.value());
      });
    }
    producers.values().forEach(KafkaProducer::close);
  }

  private static void consume(
      Map<String, Object> config, String topic, String group, String name, String assignor,
      String kind) {
    config.put("client.id", name);
    config.put("group.id", group);
    config.put("auto.offset.reset", "earliest");
    config.put("auto.commit.interval.ms", 500);
    config.put("isolation.level", "read_committed");
    if (assignor.startsWith(REMOTE)) {
      config.put("group.protocol", "consumer");
      config.put("group.remote.assignor", assignor.substring(REMOTE.length()));
    } else {
      var local = assignor.equals("range") ? RangeAssignor.class : CooperativeStickyAssignor.class;
      config.put("partition.assignment.strategy", local.getName());
    }
    if (kind.equals("static")) {
      config.put("group.instance.id", name);
    }
    var endOfInput = CompletableFuture.runAsync(() -> INPUT.lines().forEach(line -> {}));
    var text = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(config, text, text)) {
      consumer.subscribe(List.of(topic));
      while (!endOfInput.isDone()) {
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          var headers = Stream.of(record.headers().toArray())
              .map(h -> h.key() + "=" + new String(h.value(), StandardCharsets.UTF_8))
              .collect(Collectors.joining(","));
          say(name, record.partition(), record.offset(), record.key(), headers, record.value());
        }
      }
    }
  }

  private static void administer(Map<String, Object> config) throws Exception {
    try (var admin = Admin.create(config)) {
      for (String line; (line = INPUT.readLine()) != null; ) {
        try {
          say(Stream.concat(Stream.of("ok"), run(admin, line.split(" ")).stream()).toArray());
        } catch (ExecutionException error) {
          error.printStackTrace();
          say("error", Errors.forException(error.getCause()).code());
        }
      }
    }
  }

  private static Collection<?> run(Admin admin, String[] words) throws Exception {
    var name = words.length > 1 ? words[1] : "";
    var first = new TopicPartition(name, 0);
    var resource = new ConfigResource(ConfigResource.Type.TOPIC, name);
    switch (words[0]) {
      case "create" -> {
        var topic = new NewTopic(name, Integer.parseInt(words[2]), (short) -1);
        admin.createTopics(List.of(topic.configs(Map.of(words[3], words[4])))).all().get();
      }
      case "grow" -> {
        var count = NewPartitions.increaseTo(Integer.parseInt(words[2]));
        admin.createPartitions(Map.of(name, count)).all().get();
      }
      case "set" -> {
        var op = new AlterConfigOp(new ConfigEntry(words[2], words[3]), AlterConfigOp.OpType.SET);
        admin.incrementalAlterConfigs(Map.of(resource, List.of(op))).all().get();
      }
      case "trim" -> {
        var before = RecordsToDelete.beforeOffset(Long.parseLong(words[2]));
        admin.deleteRecords(Map.of(first, before)).all().get();
      }
      case "allow" -> {
        var type = ResourceType.fromString(words[2]);
        var pattern = new ResourcePattern(type, words[3], PatternType.LITERAL);
        var entry =
            new AccessControlEntry("User:" + name, "*", AclOperation.READ, AclPermissionType.ALLOW);
        admin.createAcls(List.of(new AclBinding(pattern, entry))).all().get();
      }
      case "delete-group" -> admin.deleteConsumerGroups(List.of(name)).all().get();
      case "delete" -> admin.deleteTopics(List.of(name)).all().get();
      case "topics" -> {
        return admin.listTopics().names().get();
      }
      case "partitions" -> {
        var topics = admin.describeTopics(List.of(name)).allTopicNames().get();
        return List.of(topics.get(name).partitions().size());
      }
      case "get" -> {
        var configs = admin.describeConfigs(List.of(resource)).all().get();
        return List.of(configs.get(resource).get(words[2]).value());
      }
      case "offset" -> {
        var query = Map.of(first, OffsetSpec.forTimestamp(Long.parseLong(words[2])));
        return List.of(admin.listOffsets(query).partitionResult(first).get().offset());
      }
      case "groups" -> {
        return admin.listGroups().all().get().stream().map(group -> group.groupId()).toList();
      }
      case "members" -> {
        var group = admin.describeConsumerGroups(Set.of(name)).all().get().get(name);
        return group.members().stream().map(member -> member.clientId()).toList();
      }
      case "committed" -> {
        var offsets = admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get();
        return offsets.entrySet().stream()
            .map(at -> at.getKey().partition() + ":" + at.getValue().offset())
            .toList();
      }
      default -> throw new IllegalArgumentException("unknown command " + words[0]);
    }
    return List.of();
  }
}
