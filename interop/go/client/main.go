// Command client is franz-go behind the line protocol of ../../README.md.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"iter"
	"log"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func main() {
	switch args := os.Args[3:]; os.Args[1] {
	case "produce":
		produce(args[0])
	case "consume":
		consume(args[0], args[1], args[2], args[3], args[4])
	default:
		administer()
	}
}

func connect(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options,
		kgo.SeedBrokers(strings.Split(os.Args[2], ",")...),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)),
	)...)
	if err != nil {
		log.Fatal(err)
	}
	return client
}

// input yields the words of each line of standard input.
func input() iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan() && yield(strings.Fields(lines.Text())); {
		}
	}
}

// produce is idempotent, as franz-go is by default.
func produce(topic string) {
	producers := map[string]*kgo.Client{}
	for words := range input() {
		codec := words[0]
		if producers[codec] == nil {
			producers[codec] = connect(kgo.ProducerBatchCompression(codecs[codec]))
		}
		record := kgo.KeyStringRecord(words[1], words[2])
		record.Topic = topic
		record.Headers = []kgo.RecordHeader{{Key: "trace", Value: []byte(codec)}}
		producers[codec].Produce(context.Background(), record, func(r *kgo.Record, err error) {
			if err != nil {
				log.Fatal(err)
			}
			fmt.Println(r.Partition, r.Offset, string(r.Value))
		})
	}
	for _, producer := range producers {
		if err := producer.Flush(context.Background()); err != nil {
			log.Fatal(err)
		}
		producer.Close()
	}
}

func consume(topic, group, name, assignor, kind string) {
	balancer := kgo.CooperativeStickyBalancer()
	if assignor == "range" {
		balancer = kgo.RangeBalancer()
	}
	options := []kgo.Opt{
		kgo.ClientID(name),
		kgo.ConsumeTopics(topic),
		kgo.ConsumerGroup(group),
		kgo.Balancers(balancer),
		kgo.AutoCommitMarks(),
		kgo.AutoCommitInterval(500 * time.Millisecond),
	}
	if kind == "static" {
		options = append(options, kgo.InstanceID(name))
	}
	consumer := connect(options...)
	defer consumer.Close()
	running, stop := context.WithCancel(context.Background())
	go func() {
		defer stop()
		if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
			log.Fatal(err)
		}
	}()
	for {
		fetches := consumer.PollFetches(running)
		if running.Err() != nil {
			return
		}
		if errs := fetches.Errors(); len(errs) > 0 {
			log.Fatal(errs)
		}
		for r := range fetches.RecordsAll() {
			fmt.Println(name, r.Partition, r.Offset, string(r.Key), headers(r), string(r.Value))
			consumer.MarkCommitRecords(r)
		}
	}
}

func headers(record *kgo.Record) string {
	var pairs []string
	for _, header := range record.Headers {
		pairs = append(pairs, header.Key+"="+string(header.Value))
	}
	return strings.Join(pairs, ",")
}
