package differential

// deliberate is every way in which Asof answers differently on purpose.
// docs/kafka.md tells users the same; change the two together.
var deliberate = []difference{}
