use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::limits::MAX_INFLATED_BYTES;

const STAMP: Stamp = Stamp { id: 7, epoch: 1, sequence: 40 };

fn value(timestamp: i64, value: impl Into<Bytes>) -> Record {
    Record { timestamp, value: Some(value.into()), ..Record::default() }
}

fn build(records: &[Record], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::new();
    for record in records {
        let predicted = builder.len_bytes_with(record);
        builder.push(record);
        assert_eq!(builder.len_bytes(), predicted);
    }
    builder.finish(compression, Some(STAMP)).unwrap()
}

fn read(batch: &Batch) -> Vec<Record> {
    batch.records().unwrap().map(|item| item.unwrap().1).collect()
}

/// `batch`'s header around another payload, with a right length and checksum.
fn repack(batch: &Batch, compression: Compression, payload: &[u8]) -> Batch {
    let mut bytes = [&batch.bytes()[..HEADER_BYTES], payload].concat();
    let length = (bytes.len() - at::LEADER_EPOCH) as u32;
    put(&mut bytes, at::LENGTH, length.to_be_bytes());
    put(&mut bytes, at::ATTRIBUTES, (compression as u16).to_be_bytes());
    sign(&mut bytes, None);
    Batch::parse(bytes.into()).unwrap()
}

fn awkward_records() -> Vec<Record> {
    let fields = [None, Some(Bytes::new()), Some(Bytes::from("x"))];
    let header =
        |key: &'static str, value: &Option<Bytes>| Header { key: key.into(), value: value.clone() };
    let headers = vec![header("a", &fields[0]), header("", &fields[1]), header("a", &fields[2])];
    let mut records = vec![Record { headers, ..value(5, "h") }];
    for key in &fields {
        for field in &fields {
            records.push(Record { key: key.clone(), value: field.clone(), ..value(3, "") });
        }
    }
    records.extend([value(i64::MIN, "first"), value(i64::MAX, "last"), value(-1, vec![9; 300])]);
    records
}

fn bulky_records() -> Vec<Record> {
    (0..2000).map(|n| value(n, format!("{n:0100}"))).collect()
}

#[test]
fn nulls_empties_and_headers_survive_every_codec() {
    for records in [awkward_records(), bulky_records()] {
        let latest = records.iter().map(|record| record.timestamp).max().unwrap();
        for codec in Compression::ALL {
            let batch = Batch::parse(build(&records, codec).into_bytes()).unwrap();
            assert_eq!((batch.validate(), batch.max_timestamp()), (Ok(latest), latest));
            assert_eq!((batch.compression(), batch.stamp()), (codec, Some(STAMP)));
            assert_eq!(read(&batch), records, "{codec}");
        }
    }
}

#[test]
fn the_bytes_are_those_of_the_format() {
    let headers = vec![Header { key: "h".into(), value: None }];
    let batch = build(&[Record { headers, ..value(258, "v") }], Compression::None);
    let expected: [&[u8]; 9] = [
        &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 60, 255, 255, 255, 255, 2],
        &crc32c::crc32c(&batch.bytes()[21..]).to_be_bytes(),
        &[0, 0, 0, 0, 0, 0],
        &[0, 0, 0, 0, 0, 0, 1, 2],
        &[0, 0, 0, 0, 0, 0, 1, 2],
        &[0, 0, 0, 0, 0, 0, 0, 7, 0, 1, 0, 0, 0, 40],
        &[0, 0, 0, 1],
        &[20, 0, 0, 0, 1, 2, b'v'],
        &[2, 2, b'h', 1],
    ];
    assert_eq!(batch.bytes()[..], expected.concat());
    assert_eq!(BatchBuilder::len_bytes_alone(&read(&batch)[0]), batch.bytes().len());
}

#[test]
fn stamping_gives_offsets_and_keeps_the_checksum() {
    let batch = build(&[value(1, "a"), value(2, "b")], Compression::Zstd);
    let mut log = Vec::new();
    batch.write_stamped(&mut log, Offset(10), 3);
    batch.write_stamped(&mut log, Offset(12), 3);
    let batches: Vec<_> = Batch::split(log.clone().into()).map(Result::unwrap).collect();
    assert!(batches.iter().all(|batch| batch.validate() == Ok(2)));
    assert_eq!(batches[1].end_offset(), Offset(14));
    let records = batches.iter().flat_map(|batch| batch.records().unwrap());
    assert_eq!(records.map(|item| item.unwrap().0.0).collect::<Vec<_>>(), [10, 11, 12, 13]);

    assert!(matches!(Batch::parse(log.clone().into()), Err(BatchError::Malformed(_))));
    log.pop();
    let cut: Vec<_> = Batch::split(log.into()).collect();
    assert!(matches!(cut[..], [Ok(_), Err(BatchError::Truncated { .. })]));
}

#[test]
fn a_new_stamp_gets_a_new_checksum() {
    let stamp = Stamp { id: 1 << 62, epoch: 0, sequence: 0 };
    let batch = build(&[value(1, "a")], Compression::Lz4).with_stamp(stamp);
    assert_eq!((batch.validate(), batch.stamp()), (Ok(1), Some(stamp)));
}

#[test]
fn every_flipped_bit_under_the_checksum_is_caught() {
    let bytes = build(&awkward_records(), Compression::None).into_bytes();
    for bit in at::MAGIC * 8..bytes.len() * 8 {
        let mut damaged = bytes.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(Batch::parse(damaged.into()).and_then(|batch| batch.validate()).is_err());
    }
}

#[test]
fn records_must_match_their_header() {
    let one = build(&[value(1, "a")], Compression::None);
    let two = build(&[value(1, "a"), value(1, "a")], Compression::None);
    let first = &one.bytes()[HEADER_BYTES..];
    for (header, payload) in [(&two, first), (&one, &first.repeat(2)), (&two, &first.repeat(2))] {
        let batch = repack(header, Compression::None, payload);
        assert!(matches!(batch.validate(), Err(BatchError::Malformed(_))));
    }
    assert_eq!(BatchBuilder::new().finish(Compression::None, None), Err(BatchError::Empty));
}

#[test]
fn snappy_is_read_raw_or_framed_and_written_framed() {
    let plain = build(&bulky_records(), Compression::None);
    let raw = snap::raw::Encoder::new().compress_vec(&plain.bytes()[HEADER_BYTES..]).unwrap();
    assert_eq!(read(&repack(&plain, Compression::Snappy, &raw)), bulky_records());
    let framed = build(&bulky_records(), Compression::Snappy);
    assert!(framed.bytes()[HEADER_BYTES..].starts_with(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"));
}

#[test]
fn lz4_frames_take_any_option_but_linked_blocks() {
    let plain = build(&bulky_records(), Compression::None);
    let payload = &plain.bytes()[HEADER_BYTES..];
    for options in 0..16 {
        let linked = options & 8 != 0;
        let frame = FrameInfo::new()
            .block_size(BlockSize::Max64KB)
            .content_checksum(options & 1 != 0)
            .block_checksums(options & 2 != 0)
            .content_size((options & 4 != 0).then_some(payload.len() as u64))
            .block_mode(if linked { BlockMode::Linked } else { BlockMode::Independent });
        let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
        encoder.write_all(payload).unwrap();
        let batch = repack(&plain, Compression::Lz4, &encoder.finish().unwrap());
        assert_eq!(batch.validate().ok(), (!linked).then_some(1999), "options {options}");
    }
}

#[test]
fn a_compressed_stream_must_be_whole_and_alone() {
    for codec in Compression::ALL {
        let batch = build(&awkward_records(), codec);
        let payload = &batch.bytes()[HEADER_BYTES..];
        for kept in 0..payload.len() {
            assert!(repack(&batch, codec, &payload[..kept]).validate().is_err(), "{codec} {kept}");
        }
        assert!(repack(&batch, codec, &[payload, b"x"].concat()).validate().is_err(), "{codec}");
    }
}

#[test]
fn a_codec_never_pushes_a_batch_over_its_limit() {
    let mut builder = BatchBuilder::new();
    builder.push(&value(1, "too short to shrink"));
    let limit_bytes = builder.len_bytes();
    let batch = builder.finish_within(limit_bytes, Compression::Gzip, None).unwrap();
    assert_eq!((batch.bytes().len(), batch.validate()), (limit_bytes, Ok(1)));
}

#[test]
fn gzip_may_come_in_several_members_and_nothing_else_may_follow() {
    let member = |text: &[u8]| Compression::Gzip.deflate(text, 0).unwrap().unwrap();
    let inflate = |parts: &[&[u8]]| Compression::Gzip.inflate(parts.concat().into());
    assert!(inflate(&[&member(b"one"), b"junk"]).is_err());
    assert!(inflate(&[&member(b"one")[..15]]).is_err());
    assert!(inflate(&[]).is_err());
    assert_eq!(inflate(&[&member(b"one"), &member(b""), &member(b"two")]).unwrap(), "onetwo");
}

#[test]
fn a_decompression_bomb_is_too_large() {
    let bomb = Compression::Zstd.deflate(&vec![0; MAX_INFLATED_BYTES + 1], 0).unwrap().unwrap();
    let header = build(&[value(1, "a")], Compression::None);
    let error = repack(&header, Compression::Zstd, &bomb).validate();
    assert_eq!(error, Err(BatchError::TooLarge { limit_bytes: MAX_INFLATED_BYTES }));
}

#[test]
fn mutated_batches_never_panic_and_valid_ones_can_be_read() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut valid = 0;
    for codec in Compression::ALL {
        let original = build(&awkward_records(), codec).into_bytes();
        for _ in 0..2000 {
            let mut bytes = original.to_vec();
            for _ in 0..rng.random_range(1..4) {
                let byte = [0, 1, 0x7f, 0x80, 0xff, rng.random()][rng.random_range(0..6)];
                bytes[rng.random_range(0..original.len())] = byte;
            }
            sign(&mut bytes, None);
            let Ok(batch) = Batch::parse(bytes.into()) else { continue };
            let records = batch.records().and_then(Iterator::collect::<Result<Vec<_>, _>>);
            if batch.validate().is_ok() {
                valid += 1;
                assert_eq!(records.unwrap().len(), batch.count() as usize);
            }
        }
    }
    assert!(valid > 100, "only {valid} mutants were valid");
}

#[test]
fn sequences_wrap_at_two_to_the_31() {
    assert_eq!(next_sequence(5, 3), 8);
    assert_eq!(next_sequence(i32::MAX, 1), 0);
    assert_eq!(next_sequence(i32::MAX - 1, 5), 3);
}

#[test]
fn keys_hash_as_in_kafkas_java_client() {
    for (key, hash) in [
        ("21", -973_932_308),
        ("foobar", -790_332_482),
        ("a-little-bit-long-string", -985_981_536),
        ("abc", 479_470_107),
    ] {
        assert_eq!(partitioner::murmur2(key.as_bytes()) as i32, hash, "{key}");
        assert_eq!(partition_for_key(key.as_bytes(), 300), (hash & i32::MAX) as u32 % 300);
    }
}
