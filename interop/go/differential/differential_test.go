// Package differential sends the same requests to Asof and to Apache Kafka, at every
// version that both serve, and compares the answers field by field.
//
// Any difference must be listed in deliberate, and any listed one must still occur.
package differential

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	absent = "(absent)"
	// parallelism bounds the scenarios in progress on each broker.
	parallelism = 4
)

type scenario struct {
	name string
	play func(*session)
	// apis sets the number of rounds: enough to send each of these at every version.
	apis []kmsg.Key
}

// A difference excuses the fields that match path, where the two values match kafka and
// asof. In all three, * stands for any text and | separates alternatives.
type difference struct{ path, kafka, asof, reason string }

func (d difference) covers(path, kafka, asof string) bool {
	return matches(d.path, path) && matches(d.kafka, kafka) && matches(d.asof, asof)
}

var patterns = map[string]*regexp.Regexp{}

func matches(pattern, text string) bool {
	if patterns[pattern] == nil {
		source := strings.NewReplacer(`\*`, ".*", `\|`, "|").Replace(regexp.QuoteMeta(pattern))
		patterns[pattern] = regexp.MustCompile("^(?s:" + source + ")$")
	}
	return patterns[pattern].MatchString(text)
}

func advertised(address string) map[int16]span {
	conn := must(net.Dial("tcp", address))
	defer conn.Close()
	versions := map[int16]span{}
	for _, api := range exchange(conn, kmsg.NewPtrApiVersionsRequest()).(*kmsg.ApiVersionsResponse).ApiKeys {
		versions[api.ApiKey] = span{api.MinVersion, api.MaxVersion}
	}
	return versions
}

// common is every version that Asof advertises. Kafka must have them all.
func common(t *testing.T, kafka, asof string) map[int16]span {
	theirs, ours := advertised(kafka), advertised(asof)
	for key, own := range ours {
		if other, served := theirs[key]; !served || own.min < other.min || own.max > other.max {
			t.Fatalf("%s: Asof offers %v and Kafka %v", kmsg.NameForKey(key), own, other)
		}
	}
	// Both advertise Produce from version 0 for the sake of librdkafka, and serve it from 3.
	ours[kmsg.Produce.Int16()] = span{3, ours[kmsg.Produce.Int16()].max}
	return ours
}

func play(t *testing.T, s *session, scenario scenario) {
	defer func() {
		if failure := recover(); failure != nil {
			t.Errorf("%s on %s, at or after %q: %v", s.name, s.address, s.current, failure)
			s.answers.fields = nil
		}
		for _, conn := range s.conns {
			conn.Close()
		}
	}()
	s.sent, s.pinned = map[apiVersion]bool{}, map[kmsg.Key]int16{}
	s.answers = transcript{fields: map[string]string{}}
	_, s.answers.port, _ = strings.Cut(s.address, ":")
	s.answers.alias(s.name, "it")
	s.dial()
	scenario.play(s)
}

func TestSameAnswers(t *testing.T) {
	kafka, asof := os.Getenv("KAFKA_ADDRESS"), os.Getenv("ASOF_ADDRESS")
	if kafka == "" || asof == "" {
		t.Fatal("no brokers were named: use `interop/run differential`")
	}
	versions := common(t, kafka, asof)

	var pairs [][2]*session
	var playing sync.WaitGroup
	slots := make(chan struct{}, 2*parallelism)
	for _, scenario := range scenarios {
		var last int16
		for _, key := range scenario.apis {
			last = max(last, versions[key.Int16()].max-versions[key.Int16()].min)
		}
		for round := range last + 1 {
			var pair [2]*session
			for i, address := range []string{kafka, asof} {
				name := fmt.Sprintf("%s-%02d", scenario.name, round)
				s := &session{address: address, name: name, round: round, versions: versions}
				pair[i] = s
				slots <- struct{}{}
				playing.Go(func() { play(t, s, scenario); <-slots })
			}
			pairs = append(pairs, pair)
		}
	}
	playing.Wait()

	compare(t, pairs)
	for key, served := range versions {
		for version := served.min; version <= served.max; version++ {
			if !slices.ContainsFunc(pairs, func(p [2]*session) bool { return p[1].sent[apiVersion{key, version}] }) {
				t.Errorf("no scenario compares %s v%d", kmsg.NameForKey(key), version)
			}
		}
	}
}

func compare(t *testing.T, pairs [][2]*session) {
	// Each alternative of a path is an entry of its own, so that none outlives its difference.
	var excuses []difference
	for _, listed := range deliberate {
		for path := range strings.SplitSeq(listed.path, "|") {
			excuses = append(excuses, difference{path, listed.kafka, listed.asof, listed.reason})
		}
	}
	occurred := map[difference]bool{}
	unlisted := map[string][]int16{}
	compared := 0
	for _, pair := range pairs {
		kafka, asof := pair[0].answers.fields, pair[1].answers.fields
		if kafka == nil || asof == nil {
			continue
		}
		both := maps.Clone(kafka)
		maps.Copy(both, asof)
		// An element that one side lacks is one difference, not one for each of its fields.
		var lacking []string
		for _, path := range slices.Sorted(maps.Keys(both)) {
			if slices.ContainsFunc(lacking, func(element string) bool { return strings.HasPrefix(path, element) }) {
				continue
			}
			compared++
			theirs, ours := valueAt(kafka, path), valueAt(asof, path)
			if theirs == ours {
				continue
			}
			if cmp.Or(kafka[path], asof[path]) == "present" {
				lacking = append(lacking, path)
			}
			if i := slices.IndexFunc(excuses, func(d difference) bool { return d.covers(path, theirs, ours) }); i >= 0 {
				occurred[excuses[i]] = true
			} else {
				line := fmt.Sprintf("%s: Kafka %q, Asof %q", path, theirs, ours)
				unlisted[line] = append(unlisted[line], pair[0].round)
			}
		}
	}
	for _, line := range slices.Sorted(maps.Keys(unlisted)) {
		t.Errorf("%s, in rounds %v", line, unlisted[line])
	}
	for _, listed := range excuses {
		if !occurred[listed] {
			t.Errorf("listed as deliberate, but no longer differs: %q", listed)
		}
	}
	t.Logf("compared %d fields in %d runs of %d scenarios", compared, len(pairs), len(scenarios))
}

func valueAt(fields map[string]string, path string) string {
	if value, present := fields[path]; present {
		return value
	}
	return absent
}

var scenarios = []scenario{
	{"handshake", handshake, []kmsg.Key{kmsg.ApiVersions, kmsg.DescribeCluster}},
	{"metadata", describeTopics, []kmsg.Key{kmsg.Metadata}},
	{"topics", manageTopics, []kmsg.Key{kmsg.CreateTopics, kmsg.DeleteTopics, kmsg.CreatePartitions}},
	{"configs", manageConfigs, []kmsg.Key{kmsg.DescribeConfigs, kmsg.AlterConfigs, kmsg.IncrementalAlterConfigs}},
	{"produce", produceRecords, []kmsg.Key{kmsg.Produce}},
	{"idempotence", produceOnce, []kmsg.Key{kmsg.InitProducerID}},
	{"fetch", fetchRecords, []kmsg.Key{kmsg.Fetch}},
	{"offsets", lookUpOffsets, []kmsg.Key{kmsg.ListOffsets, kmsg.DeleteRecords, kmsg.OffsetForLeaderEpoch}},
	{"contents", keepContents, nil},
	{"operations", operate, []kmsg.Key{kmsg.ElectLeaders, kmsg.DescribeLogDirs, kmsg.ListTransactions}},
	{"clocks", stampRecords, nil},
	{"commits", commitOffsets, []kmsg.Key{kmsg.OffsetCommit, kmsg.OffsetFetch, kmsg.FindCoordinator}},
	{"members", rebalance, []kmsg.Key{kmsg.JoinGroup}},
	{"logins", logInOutOfTurn, []kmsg.Key{kmsg.SASLHandshake, kmsg.SASLAuthenticate}},
	{"acls", manageACLs, []kmsg.Key{kmsg.CreateACLs, kmsg.DescribeACLs, kmsg.DeleteACLs}},
	{"users", manageUsers, []kmsg.Key{kmsg.AlterClientQuotas, kmsg.DescribeClientQuotas}},
	{"static", replaceStaticMember, []kmsg.Key{kmsg.JoinGroup}},
	{"consumers", handOver, []kmsg.Key{kmsg.ConsumerGroupHeartbeat, kmsg.ConsumerGroupDescribe}},
	{"paused", pauseStaticConsumer, []kmsg.Key{kmsg.ConsumerGroupHeartbeat}},
	{"pattern", subscribeByPattern, nil},
	{"mixed", changeProtocol, nil},
	{"transactions", transact, []kmsg.Key{kmsg.AddOffsetsToTxn, kmsg.AddPartitionsToTxn}},
	{"implicit", transactImplicitly, nil},
}
