//! The codec against an independent one, and against bad input.

use std::{collections::BTreeMap, fmt::Debug};

use asof_kafka::{sample::Sampler, *};
use bytes::{Bytes, BytesMut};
use kafka_protocol::{
    messages::{self as oracle, RequestHeader, ResponseHeader},
    protocol::{Decodable, Encodable, HeaderVersion},
};

const WORDS: [&str; 4] = ["a", "orders", "é", "a-name-of-some-length"];

/// Each number, boolean and string of a message, by the name of its field.
fn fields(message: &impl Debug) -> BTreeMap<String, Vec<String>> {
    let mut text = format!("{message:?}").replace("v3_and_below_", "");
    for wrapper in
        ["Some", "ErrorCode", "BrokerId", "ProducerId", "TopicName", "GroupId", "TransactionalId"]
    {
        text = text.replace(&format!(" {wrapper}("), " ");
    }
    let mut fields = BTreeMap::<_, Vec<_>>::new();
    let words: Vec<_> = text.split(' ').collect();
    for pair in words.windows(2) {
        let value = pair[1].trim_end_matches([',', ')']);
        let is_word = WORDS.iter().any(|word| value == format!("{word:?}"));
        if let Some(name) = pair[0].strip_suffix(':')
            && (is_word || value.parse::<i64>().is_ok() || value.parse::<bool>().is_ok())
        {
            fields.entry(name.to_owned()).or_default().push(value.to_owned());
        }
    }
    fields
}

/// The oracle reads `frame` as `ours`, and writes the same bytes again.
fn agree<H, B>(frame: Frame, ours: &impl Debug, version: i16)
where
    H: Decodable + Encodable,
    B: Decodable + Encodable + HeaderVersion + Debug,
{
    let context = format!("version {version} of {}: {ours:?}", std::any::type_name::<B>());
    let frame = frame.into_bytes();
    assert_eq!(frame[..4], (frame.len() as u32 - 4).to_be_bytes());
    let mut rest = frame.slice(4..);
    let header = H::decode(&mut rest, B::header_version(version)).expect(&context);
    let body = B::decode(&mut rest, version).expect(&context);
    let mut again = BytesMut::new();
    header.encode(&mut again, B::header_version(version)).expect(&context);
    body.encode(&mut again, version).expect(&context);
    assert_eq!(again, frame[4..], "{context}");
    // Equal bytes would not show that two fields of one type had changed places.
    let theirs = fields(&body);
    for (name, values) in fields(ours) {
        let mut theirs = theirs.get(&name).into_iter().flatten();
        assert!(values.iter().all(|value| theirs.any(|v| v == value)), "{name} in {context}");
    }
}

fn compare<R: Request, Q, S>() -> ApiKey
where
    Q: Decodable + Encodable + HeaderVersion + Debug,
    S: Decodable + Encodable + HeaderVersion + Debug,
{
    let mut sampler = Sampler::new(1, &WORDS).without_nulls();
    for version in R::KEY.versions() {
        for id in 0..30 {
            let (request, response): (R, _) = (sampler.message(version), sampler.message(version));
            agree::<RequestHeader, Q>(
                encode_request(&request, version, id, "c"),
                &request,
                version,
            );
            let frame = encode_response::<R>(&response, version, id);
            agree::<ResponseHeader, S>(frame, &response, version);
        }
    }
    R::KEY
}

#[test]
fn every_version_of_every_message_matches_the_oracle() {
    macro_rules! compare {
        ($($module:ident $request:ident $response:ident,)*) => {
            [$(compare::<$module::Request, oracle::$request, oracle::$response>(),)*]
        };
    }
    let compared = compare! {
        produce ProduceRequest ProduceResponse,
        fetch FetchRequest FetchResponse,
        list_offsets ListOffsetsRequest ListOffsetsResponse,
        metadata MetadataRequest MetadataResponse,
        offset_commit OffsetCommitRequest OffsetCommitResponse,
        offset_fetch OffsetFetchRequest OffsetFetchResponse,
        find_coordinator FindCoordinatorRequest FindCoordinatorResponse,
        join_group JoinGroupRequest JoinGroupResponse,
        heartbeat HeartbeatRequest HeartbeatResponse,
        leave_group LeaveGroupRequest LeaveGroupResponse,
        sync_group SyncGroupRequest SyncGroupResponse,
        describe_groups DescribeGroupsRequest DescribeGroupsResponse,
        list_groups ListGroupsRequest ListGroupsResponse,
        sasl_handshake SaslHandshakeRequest SaslHandshakeResponse,
        api_versions ApiVersionsRequest ApiVersionsResponse,
        create_topics CreateTopicsRequest CreateTopicsResponse,
        delete_topics DeleteTopicsRequest DeleteTopicsResponse,
        delete_records DeleteRecordsRequest DeleteRecordsResponse,
        init_producer_id InitProducerIdRequest InitProducerIdResponse,
        offset_for_leader_epoch OffsetForLeaderEpochRequest OffsetForLeaderEpochResponse,
        add_partitions_to_txn AddPartitionsToTxnRequest AddPartitionsToTxnResponse,
        add_offsets_to_txn AddOffsetsToTxnRequest AddOffsetsToTxnResponse,
        end_txn EndTxnRequest EndTxnResponse,
        txn_offset_commit TxnOffsetCommitRequest TxnOffsetCommitResponse,
        describe_acls DescribeAclsRequest DescribeAclsResponse,
        create_acls CreateAclsRequest CreateAclsResponse,
        delete_acls DeleteAclsRequest DeleteAclsResponse,
        describe_configs DescribeConfigsRequest DescribeConfigsResponse,
        alter_configs AlterConfigsRequest AlterConfigsResponse,
        describe_log_dirs DescribeLogDirsRequest DescribeLogDirsResponse,
        sasl_authenticate SaslAuthenticateRequest SaslAuthenticateResponse,
        create_partitions CreatePartitionsRequest CreatePartitionsResponse,
        delete_groups DeleteGroupsRequest DeleteGroupsResponse,
        elect_leaders ElectLeadersRequest ElectLeadersResponse,
        incremental_alter_configs IncrementalAlterConfigsRequest IncrementalAlterConfigsResponse,
        alter_partition_reassignments AlterPartitionReassignmentsRequest AlterPartitionReassignmentsResponse,
        list_partition_reassignments ListPartitionReassignmentsRequest ListPartitionReassignmentsResponse,
        offset_delete OffsetDeleteRequest OffsetDeleteResponse,
        describe_client_quotas DescribeClientQuotasRequest DescribeClientQuotasResponse,
        alter_client_quotas AlterClientQuotasRequest AlterClientQuotasResponse,
        describe_user_scram_credentials DescribeUserScramCredentialsRequest DescribeUserScramCredentialsResponse,
        alter_user_scram_credentials AlterUserScramCredentialsRequest AlterUserScramCredentialsResponse,
        describe_cluster DescribeClusterRequest DescribeClusterResponse,
        describe_producers DescribeProducersRequest DescribeProducersResponse,
        describe_transactions DescribeTransactionsRequest DescribeTransactionsResponse,
        list_transactions ListTransactionsRequest ListTransactionsResponse,
        consumer_group_heartbeat ConsumerGroupHeartbeatRequest ConsumerGroupHeartbeatResponse,
        consumer_group_describe ConsumerGroupDescribeRequest ConsumerGroupDescribeResponse,
    };
    assert_eq!(compared, ApiKey::ALL);
}

struct Fuzz {
    sampler: Sampler,
    refused: usize,
}

impl Visitor for Fuzz {
    fn visit<R: Request>(&mut self) {
        for version in R::KEY.versions() {
            for id in 0..20 {
                let request: R = self.sampler.message(version);
                let sent = encode_request(&request, version, id, "c").into_bytes().slice(4..);
                let (header, decoded) = decode_request(sent.clone()).unwrap();
                assert_eq!((header.key, header.version), (R::KEY, version));
                assert_eq!((header.correlation_id, decoded), (id, request.into()));
                let cut = decode_request(sent.slice(..sent.len() - 1));
                assert_eq!(cut, Err(DecodeError::Truncated));

                let response = self.sampler.message(version);
                let answer = encode_response::<R>(&response, version, id).into_bytes().slice(4..);
                assert_eq!(decode_response::<R>(answer.clone(), version), Ok((id, response)));

                for _ in 0..25 {
                    let request = decode_request(self.sampler.mutate(&sent).into());
                    self.refused += usize::from(request.is_err());
                    drop(decode_response::<R>(self.sampler.mutate(&answer).into(), version));
                }
            }
        }
    }
}

#[test]
fn every_message_survives_a_round_trip_and_damage_never_panics() {
    let mut fuzz = Fuzz { sampler: Sampler::new(2, &WORDS), refused: 0 };
    ApiKey::ALL.iter().for_each(|key| key.visit(&mut fuzz));
    assert!(fuzz.refused > 10_000, "the damage was too mild: {} refused", fuzz.refused);
}

fn metadata_request(version: u8, rest: &[u8]) -> Result<AnyRequest, DecodeError> {
    let frame = [&[0, 3, 0, version, 0, 0, 0, 1, 0xff, 0xff], rest].concat();
    decode_request(frame.into()).map(|(_, request)| request)
}

#[test]
fn a_count_is_not_believed() {
    assert_eq!(metadata_request(1, b"\x7f\xff\xff\xff"), Err(DecodeError::Truncated));
    assert_eq!(metadata_request(9, b"\0\xff\xff\xff\xff\x0f"), Err(DecodeError::Truncated));
    assert_eq!(metadata_request(9, b"\xff\xff\xff\xff\x0f"), Err(DecodeError::TooManyElements));
    let names = |count: usize| [&(count as u32).to_be_bytes()[..], &vec![0; 2 * count]].concat();
    assert!(metadata_request(1, &names(MAX_REQUEST_ELEMENTS)).is_ok());
    let too_many = metadata_request(1, &names(MAX_REQUEST_ELEMENTS + 1));
    assert_eq!(too_many, Err(DecodeError::TooManyElements));
}

#[test]
fn a_long_name_cannot_be_multiplied_by_its_partitions() {
    let decode = |name_bytes| {
        let (name, partition_indexes) = ("x".repeat(name_bytes), vec![0; 90_000]);
        let topics = Some(vec![offset_fetch::Topic { name, partition_indexes }]);
        let frame =
            encode_request(&offset_fetch::Request { topics, ..Default::default() }, 1, 0, "");
        decode_request(frame.into_bytes().slice(4..)).map(drop)
    };
    assert_eq!((decode(249), decode(30_000)), (Ok(()), Err(DecodeError::TooManyElements)));
}

#[test]
fn tagged_fields_are_skipped() {
    let tagged = metadata_request(12, b"\x01\x05\x02ab\0\x01\0\x01\x09\x01c");
    assert_eq!(tagged, Ok(metadata::Request::default().into()));
}

#[test]
fn a_size_is_checked_alone() {
    for size in [i32::MIN, -1, 0, 7, MAX_REQUEST_BYTES as i32 + 1] {
        assert_eq!(request_bytes(size.to_be_bytes()), Err(DecodeError::FrameSize(size)));
    }
    assert_eq!(request_bytes((MAX_REQUEST_BYTES as i32).to_be_bytes()), Ok(MAX_REQUEST_BYTES));
}

#[test]
fn records_are_not_copied_in_either_direction() {
    let records = Bytes::from(vec![7; 100_000]);
    let partition_data = vec![produce::Partition { index: 0, records: Some(records.clone()) }];
    let topic_data = vec![produce::Topic { name: "t".into(), partition_data }];
    let frame = encode_request(&produce::Request { topic_data, ..Default::default() }, 9, 0, "");
    assert!(frame.chunks().iter().any(|chunk| chunk.as_ptr() == records.as_ptr()));

    let frame = frame.into_bytes();
    let Ok((_, AnyRequest::Produce(request))) = decode_request(frame.slice(4..)) else { panic!() };
    let decoded = request.topic_data[0].partition_data[0].records.clone().unwrap();
    assert_eq!(decoded, records);
    assert!(frame.as_ptr_range().contains(&decoded.as_ptr()));
}
