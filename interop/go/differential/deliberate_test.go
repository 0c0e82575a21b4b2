package differential

// deliberate is every way in which Asof answers differently on purpose, as
// {field, Kafka's value, Asof's value, reason}.
// docs/kafka.md tells users the same; change the two together.
var deliberate = []difference{
	// What is offered.
	{"versions: ApiKeys[*]", "present", absent, "only what works is advertised"},
	{"versions: ApiKeys[*].MaxVersion", "*", "*", "newer versions are for features that Asof lacks"},
	{"versions from the future: ApiKeys[*]", absent, "present", "the refusal lists every request, not just ApiVersions"},
	{"versions: *Features[*]", "present", absent, "only features that clients act on are reported"},
	{"versions: SupportedFeatures[*].MinVersion", "0", "1|2", fixedFeatures},
	{"versions: SupportedFeatures[*]", absent, "present", fixedFeatures},

	// Topics.
	{"describe and create: *.ErrorCode", "UNKNOWN_TOPIC_OR_PARTITION", "NONE", autoCreation},
	{"describe and create: *.Partitions[0]", absent, "present", autoCreation},
	{"describe and create: *.TopicID", "none", "some", autoCreation},
	{"create as a dry run: *.TopicID", "some", "none", "a topic that was not created has no id"},
	{"placement is accepted", "true", "false", "the cluster places replicas"},

	// Settings.
	{"recompression is accepted", "true", "false", unhonoured},
	{"unclean election is accepted", "true", "false", unhonoured},
	{"create*.Configs[*]|settings: *.Configs[*]", "present", absent, "only settings that are honoured are listed"},
	{"*.Configs[audit.required]|*.Configs[audit.topic]|*.Configs[condition.headers]|*.Configs[immutable]|*.Configs[retention.wait.for.groups]|*.Configs[schema.validation]", absent, "present", "Asof's own settings"},
	{"*.Configs[retention.ms].Value", "604800000", "-1", "by default everything is kept"},
	{"*.Configs[max.message.bytes].Value", "1048588", "8388608", "one limit for both of Asof's APIs"},
	{"*.Configs[segment.bytes].Value", "1073741824", "134217728", smallSegments},
	{"*.Configs[segment.ms].Value", "604800000", "86400000", smallSegments},
	{"*.Configs[segment.bytes].ConfigType", "INT", "LONG", "it may exceed 2 GiB"},
	{"*.Configs[min.insync.replicas].Source", "3|DYNAMIC_DEFAULT_BROKER_CONFIG", "5|DEFAULT_CONFIG", "its default is a majority, not a broker's setting"},

	// Writing.
	{"produce an unknown codec: *.ErrorCode|produce gzip that is not: *.ErrorCode|produce linked lz4 blocks: *.ErrorCode", "UNKNOWN_SERVER_ERROR", "INVALID_RECORD", "the fault is the batch's"},
	{"produce a bad checksum: *.LogStartOffset|produce too much: *.LogStartOffset", "-1", "0", startInRefusals},
	{"produce an unknown codec: *.LogStartOffset|produce no records: *.LogStartOffset", "0", "-1", startInRefusals},
	{"write ten years ahead: *.ErrorRecords[0]", "present", absent, "a batch is refused as a whole, with one message"},
	{"the stored maximum time", "30", "9", "a batch is stored as sent; look-ups use its records' times"},
	{"sequence repeated*.LogAppendTime", "some", "-1", "a repeat gets the first answer, and a CreateTime topic has no append time"},
	{"sequence repeated from six batches back: *.ErrorCode", "OUT_OF_ORDER_SEQUENCE_NUMBER", "NONE", longerMemory},
	{"sequence repeated from six batches back: *.BaseOffset", "-1", "2", longerMemory},

	// Reading.
	{"a fetch session is granted", "true", "false", "fetch sessions are declined, which the protocol allows"},
	{"look up -3 when all is gone: *", "3|8|some", "-1", "a deleted record is never reported"},
	{"fetch in a later epoch: *", "UNKNOWN_LEADER_EPOCH|-1|[]", "NONE|0|20|[0-9:* 10-19:*]", anyEpoch},
	{"look up in a later epoch: *", "UNKNOWN_LEADER_EPOCH|-1", "NONE|some|5", anyEpoch},
	{"the end of this epoch, from a later one: *", "UNKNOWN_LEADER_EPOCH|-1", "NONE|some|5", anyEpoch},
	{"the end of a later epoch: *", "-1", "some|5", "readers never see a record that is later truncated, so every epoch is good to the end"},

	// Transactions.
	{"describe the producers once *.CoordinatorEpoch", "some", "-1", "a marker is fenced by its transaction's serial"},
	{"*describe *.Topics[__consumer_offsets]", "present", absent, "there are no internal topics"},
	{"*write after the end: *.LogStartOffset|*write when fenced: *.LogStartOffset|write to an undeclared partition: *.LogStartOffset", "-1", "0", startInRefusals},

	// Groups.
	{"commit past the end: *.ErrorCode", "NONE", "OFFSET_OUT_OF_RANGE", neverPastTheEnd},
	{"offsets after a commit past the end: *.Offset", "6", "-1", neverPastTheEnd},
	{"offsets after a commit past the end: *.Metadata", "note", "", neverPastTheEnd},
	{"commit a negative offset: *.ErrorCode", "NONE", "OFFSET_OUT_OF_RANGE", "a pointer is a position in the log"},
	{"commit to no group: *.ErrorCode", "NONE", "INVALID_GROUP_ID", "a group has a name"},
	{"a session of 1 s is accepted", "false", "true", "a crashed member can be replaced sooner"},
	{"describe a group before the assignment: *.MemberAssignment", "A", "", "an assignment ends with its generation"},
	{"commit in a missing group: *.ErrorCode", "GROUP_ID_NOT_FOUND", "ILLEGAL_GENERATION", "the code of earlier versions, on which a classic member joins again"},
	{"beat *: HeartbeatIntervalMillis", "5000", "2000|200", "handovers are quicker"},
	{"describe it as a classic group: *", "Dead||(absent)", "Stable|consumer|range|present", "older tools can see the members of any group"},
}

const (
	fixedFeatures   = "a feature cannot be turned off, and version 3 leaves out those that can"
	autoCreation    = "the answer waits for the topic that it creates"
	unhonoured      = "a setting that would not be honoured is refused"
	smallSegments   = "space is given back sooner"
	startInRefusals = "a refusal has the log's start if the batch reached the partition, and the brokers check in different orders"
	longerMemory    = "more than five batches of a producer are remembered"
	anyEpoch        = "any node can answer, so the client's idea of the leader is no reason to refuse"
	neverPastTheEnd = "a pointer past the end would skip records that are yet to be written"
)
