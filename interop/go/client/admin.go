package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

func administer() {
	for words := range input() {
		// A client for each command, so that no answer comes from franz-go's metadata cache.
		// Ping finds a live seed; other requests can give up at a dead one.
		client := connect()
		if err := client.Ping(context.Background()); err != nil {
			log.Fatal(err)
		}
		admin := kadm.NewClient(client)
		answer, err := run(context.Background(), admin, words[0], words[1:])
		admin.Close()
		if err == nil {
			fmt.Println("ok", strings.Join(answer, " "))
		} else if refusal, ok := errors.AsType[*kerr.Error](err); ok {
			fmt.Println("error", refusal.Code)
		} else {
			fmt.Println("error", err)
		}
	}
}

func number(word string) int64 {
	n, err := strconv.ParseInt(word, 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	return n
}

func one(value any) []string { return []string{fmt.Sprint(value)} }

func run(ctx context.Context, admin *kadm.Client, command string, args []string) (answer []string, err error) {
	switch command {
	case "create":
		_, err := admin.CreateTopic(ctx, int32(number(args[1])), -1, map[string]*string{args[2]: &args[3]}, args[0])
		return nil, err
	case "topics":
		topics, err := admin.ListTopics(ctx)
		return topics.Names(), err
	case "partitions":
		topics, err := admin.ListTopics(ctx, args[0])
		return one(len(topics[args[0]].Partitions)), cmp.Or(err, topics.Error())
	case "grow":
		grown, err := admin.UpdatePartitions(ctx, int(number(args[1])), args[0])
		return nil, cmp.Or(err, grown.Error())
	case "set":
		altered, err := admin.AlterTopicConfigs(ctx, []kadm.AlterConfig{{Name: args[1], Value: &args[2]}}, args[0])
		if err != nil {
			return nil, err
		}
		return nil, altered[0].Err
	case "get":
		described, err := admin.DescribeTopicConfigs(ctx, args[0])
		if err != nil {
			return nil, err
		}
		for _, config := range described[0].Configs {
			if config.Key == args[1] {
				answer = append(answer, config.MaybeValue())
			}
		}
		return answer, described[0].Err
	case "trim":
		var before kadm.Offsets
		before.AddOffset(args[0], 0, number(args[1]), -1)
		trimmed, err := admin.DeleteRecords(ctx, before)
		return nil, cmp.Or(err, trimmed.Error())
	case "offset":
		listed, err := admin.ListOffsetsAfterMilli(ctx, number(args[1]), args[0])
		return one(listed[args[0]][0].Offset), cmp.Or(err, listed.Error())
	case "groups":
		groups, err := admin.ListGroups(ctx)
		return groups.Groups(), err
	case "members":
		groups, err := admin.DescribeGroups(ctx, args[0])
		for _, member := range groups[args[0]].Members {
			answer = append(answer, member.ClientID)
		}
		return answer, cmp.Or(err, groups.Error())
	case "committed":
		offsets, err := admin.FetchOffsets(ctx, args[0])
		for partition, at := range offsets[args[1]] {
			answer = append(answer, fmt.Sprintf("%d:%d", partition, at.At))
		}
		return answer, cmp.Or(err, offsets.Error())
	case "delete-group":
		deleted, err := admin.DeleteGroup(ctx, args[0])
		return nil, cmp.Or(err, deleted.Err)
	case "delete":
		_, err := admin.DeleteTopic(ctx, args[0])
		return nil, err
	}
	return observe(ctx, admin, command, args)
}

// observe serves the commands by which the driver watches every client's work.
func observe(ctx context.Context, admin *kadm.Client, command string, args []string) (answer []string, err error) {
	switch command {
	case "group":
		groups, err := admin.DescribeGroups(ctx, args[0])
		group := groups[args[0]]
		answer = []string{fmt.Sprint(group.Coordinator.NodeID), group.State, cmp.Or(group.Protocol, "-")}
		for _, member := range group.Members {
			answer = append(answer, member.ClientID+"="+member.MemberID)
		}
		return answer, cmp.Or(err, groups.Error())
	case "transaction":
		found := admin.FindTxnCoordinators(ctx, args[0])[args[0]]
		return one(found.NodeID), found.Err
	case "evict":
		left, err := admin.LeaveGroup(ctx, kadm.LeaveGroup(args[0]).InstanceIDs(args[1]))
		return nil, cmp.Or(err, left.Error())
	case "batches":
		return batches(ctx, args[0], number(args[1]))
	}
	return nil, fmt.Errorf("unknown command %q", command)
}

// batches reads count records and names each distinct way they are stored, as
// HEADERS/CODEC/IDEMPOTENT.
func batches(ctx context.Context, topic string, count int64) (kinds []string, err error) {
	consumer := connect(kgo.ConsumeTopics(topic))
	defer consumer.Close()
	names := []string{"none", "gzip", "snappy", "lz4", "zstd"}
	seen := map[string]bool{}
	for count > 0 {
		fetches := consumer.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		for r := range fetches.RecordsAll() {
			count--
			kind := fmt.Sprintf("%s/%s/%t", headers(r), names[r.Attrs.CompressionType()], r.ProducerID >= 0)
			if !seen[kind] {
				seen[kind] = true
				kinds = append(kinds, kind)
			}
		}
	}
	return kinds, nil
}
