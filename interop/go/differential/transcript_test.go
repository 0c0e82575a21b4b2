package differential

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"reflect"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A transcript maps "STEP: FIELD.PATH" to a value. Every field of every answer is in it.
// Normalising hides only what each broker chooses for itself: ids, ports, epochs, clock
// readings, the order of lists and the wording of error messages.
type transcript struct {
	fields map[string]string
	// aliases stand for the session's name and for member ids.
	aliases []string
	port    string
}

// labels are the fields that tell the elements of a list apart, whatever their order.
var labels = []string{"Topic", "Partition", "Group", "ResourceName", "Name", "ApiKey", "Key", "MemberID"}

func (t *transcript) alias(text, alias string) {
	if text != "" {
		t.aliases = append([]string{text, alias}, t.aliases...)
	}
}

// note keeps a fact that a scenario has worked out from answers.
func (t *transcript) note(path string, value any) {
	aliases := strings.NewReplacer(t.aliases...)
	path = aliases.Replace(path)
	if _, taken := t.fields[path]; taken {
		panic("two answers for " + path)
	}
	t.fields[path] = aliases.Replace(fmt.Sprint(value))
}

func (t *transcript) add(step string, response kmsg.Response) {
	t.walk(step+": ", "", reflect.ValueOf(response).Elem())
}

func (t *transcript) walk(path, field string, v reflect.Value) {
	switch field {
	case "ErrorMessage", "UnknownTags", "Version":
	case "ErrorCode":
		name := "NONE"
		if code := int16(v.Int()); code != 0 {
			name = kerr.TypedErrorForCode(code).Message
		}
		t.note(path, name)
	case "Port":
		t.note(path, strings.Replace(fmt.Sprint(v), t.port, "own", 1))
	case "ClusterID", "TopicID":
		t.note(path, map[bool]string{true: "none", false: "some"}[v.IsZero()])
	case "ProducerID", "LeaderEpoch", "FinalizedFeaturesEpoch", "LogAppendTime", "StartTimestamp", "LastTimestamp", "CoordinatorEpoch":
		t.note(path, map[bool]string{true: fmt.Sprint(v), false: "some"}[v.Int() < 0])
	case "RecordBatches":
		t.note(path, batches(v.Bytes()))
	default:
		t.descend(path, v)
	}
}

func (t *transcript) descend(path string, v reflect.Value) {
	switch {
	case v.Kind() == reflect.Pointer && v.IsNil():
		t.note(path, "null")
	case v.Kind() == reflect.Pointer:
		t.descend(path, v.Elem())
	case v.Kind() == reflect.Struct:
		if !strings.HasSuffix(path, " ") {
			path += "."
		}
		for field, value := range v.Fields() {
			t.walk(path+field.Name, field.Name, value)
		}
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Struct:
		for i := range v.Len() {
			element := fmt.Sprintf("%s[%s]", path, label(v.Index(i), i))
			t.note(element, "present")
			t.descend(element, v.Index(i))
		}
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		t.note(path, string(v.Bytes()))
	default:
		t.note(path, v)
	}
}

func label(element reflect.Value, index int) string {
	for _, name := range labels {
		if field := reflect.Indirect(element.FieldByName(name)); field.IsValid() {
			return fmt.Sprint(field)
		}
	}
	return fmt.Sprint(index)
}

// batches gives each batch's offsets and a digest of all its bytes after the leader epoch.
// A transaction's batch holds an id that the broker chose, so it is described instead.
func batches(raw []byte) string {
	if raw == nil {
		return "null"
	}
	var found []string
	for len(raw) > 0 {
		// Kafka cuts the last batch at the byte limit, and clients drop that part.
		if len(raw) < 12 || len(raw) < 12+int(binary.BigEndian.Uint32(raw[8:])) {
			break
		}
		var batch kmsg.RecordBatch
		size := 12 + binary.BigEndian.Uint32(raw[8:])
		must(0, batch.ReadFrom(raw[:size]))
		last := batch.FirstOffset + int64(batch.LastOffsetDelta)
		digest := sha256.Sum256(raw[16:size])
		content := fmt.Sprintf("%x", digest[:4])
		if batch.Attributes&transactionalBit != 0 {
			content = fmt.Sprintf("%#x,epoch=%d,sequence=%d", batch.Attributes, batch.ProducerEpoch, batch.FirstSequence)
		}
		if batch.Attributes&controlBit != 0 {
			var marker kmsg.Record
			must(0, marker.ReadFrom(batch.Records))
			content += fmt.Sprintf(",key=%x,%d-bytes", marker.Key, len(marker.Value))
		}
		found = append(found, fmt.Sprintf("%d-%d:%s", batch.FirstOffset, last, content))
		raw = raw[size:]
	}
	return fmt.Sprint(found)
}
