//! Logging in on the Kafka door, and managing users, ACLs and quotas through it.

use std::io::Write;

use asof_kafka::{
    ErrorCode, Secret, alter_client_quotas, alter_user_scram_credentials, create_acls, delete_acls,
    describe_acls, describe_client_quotas, describe_user_scram_credentials, metadata,
    sasl_authenticate, sasl_handshake,
};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ring::{digest::digest, hmac, pbkdf2};
use serde_json::json;

use crate::{
    doors::Tls,
    kafka::{Kafka, metadata_of},
    secured::{ADMIN, Login, Secured, password},
};

type Mechanism = (&'static str, hmac::Algorithm, pbkdf2::Algorithm);

fn mechanisms() -> [Mechanism; 2] {
    [
        ("SCRAM-SHA-256", hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        ("SCRAM-SHA-512", hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    ]
}

fn salted((_, mac, kdf): Mechanism, password: &str, salt: &[u8], rounds: u32) -> Vec<u8> {
    let mut salted = vec![0; mac.digest_algorithm().output_len()];
    pbkdf2::derive(kdf, rounds.try_into().unwrap(), salt, password.as_bytes(), &mut salted);
    salted
}

/// The node's token. After version 0 of the handshake, tokens are bare frames.
fn exchange(kafka: &mut Kafka<Tls>, version: i16, token: String) -> Option<String> {
    let answer = if version == 0 {
        let frame = [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat();
        kafka.socket.write_all(&frame).unwrap();
        kafka.frame()?
    } else {
        let answer = kafka.call(&sasl_authenticate::Request { auth_bytes: Secret(token.into()) });
        (answer.error_code == ErrorCode::NONE).then_some(answer.auth_bytes.0)?
    };
    Some(String::from_utf8(answer.into()).unwrap())
}

fn scram(cluster: &Secured, how: Mechanism, version: i16, login: Login) -> Option<Kafka<Tls>> {
    let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(how.1, key), text.as_bytes());
    let mut kafka = cluster.kafka_stranger(1);
    kafka.call_at(version, &sasl_handshake::Request { mechanism: how.0.into() });
    let hello = format!("n={},r=nonce", login.0);
    let challenge = exchange(&mut kafka, version, format!("n,,{hello}")).expect("a challenge");
    let fields: Vec<_> = challenge.split(',').map(|field| &field[2..]).collect();
    let key = salted(how, login.1, &BASE64.decode(fields[1]).unwrap(), fields[2].parse().unwrap());
    let (client_key, signed) = (sign(&key, "Client Key"), format!("c=biws,r={}", fields[0]));
    let transcript = format!("{hello},{challenge},{signed}");
    let mask = sign(digest(how.1.digest_algorithm(), client_key.as_ref()).as_ref(), &transcript);
    let proof: Vec<_> = client_key.as_ref().iter().zip(mask.as_ref()).map(|(a, b)| a ^ b).collect();
    let last = exchange(&mut kafka, version, format!("{signed},p={}", BASE64.encode(proof)))?;
    let expected = sign(sign(&key, "Server Key").as_ref(), &transcript);
    assert_eq!(last, format!("v={}", BASE64.encode(expected)));
    Some(kafka)
}

#[test]
fn kafka_and_the_commands_share_one_set_of_users_acls_and_quotas() {
    let cluster = Secured::start(1, &[]);
    cluster.add_user("ann", &["read --subject orders-value"]);
    for (how, version) in mechanisms().into_iter().flat_map(|how| [(how, 0), (how, 1)]) {
        let mut kafka = scram(&cluster, how, version, ("ann", &password("ann"))).unwrap();
        assert_eq!(kafka.topic("orders").error_code, ErrorCode::TOPIC_AUTHORIZATION_FAILED);
        assert!(scram(&cluster, how, version, ("ann", "a guess")).is_none());
        assert!(scram(&cluster, how, version, ("nobody", "a guess")).is_none());
    }
    let unknown = sasl_handshake::Request { mechanism: "GSSAPI".into() };
    let offer = cluster.kafka_stranger(1).call(&unknown);
    assert_eq!(offer.error_code, ErrorCode::UNSUPPORTED_SASL_MECHANISM);
    assert_eq!(offer.mechanisms, ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]);

    let mut admin = cluster.kafka(1, ADMIN);
    credentials(&cluster, &mut admin);
    acls(&cluster, &mut admin);
    quotas(&cluster, &mut admin);
}

fn credentials(cluster: &Secured, admin: &mut Kafka<Tls>) {
    use alter_user_scram_credentials::{Request, Upsertion};
    let [sha256, sha512] = mechanisms();
    let mut put = |iterations: u32| {
        let salted_password = Secret(salted(sha512, &password("bob"), b"salt", iterations).into());
        let (name, salt, iterations) = ("bob".into(), "salt".into(), iterations as i32);
        let upsertions = vec![Upsertion { name, mechanism: 2, iterations, salt, salted_password }];
        admin.call(&Request { upsertions, deletions: Vec::new() }).results[0].error_code
    };
    assert_eq!((put(1), put(4096)), (ErrorCode::UNACCEPTABLE_CREDENTIAL, ErrorCode::NONE));
    assert!(scram(cluster, sha512, 1, ("bob", &password("bob"))).is_some());
    assert!(scram(cluster, sha256, 1, ("bob", &password("bob"))).is_none());
    cluster.by("bob", "topic list").ok();
    let users = admin.call(&describe_user_scram_credentials::Request::default()).results;
    let users: Vec<_> = users.iter().map(|it| (&*it.user, it.credential_infos.len())).collect();
    assert_eq!(users, [("ann", 2), ("bob", 1)]);
}

fn acls(cluster: &Secured, admin: &mut Kafka<Tls>) {
    let (topic, prefixed, write, allow, any, matching) = (2, 4, 4, 3, 1, 2);
    let creation = |host: &str| create_acls::Creation {
        resource_type: topic,
        resource_name: "ord".into(),
        resource_pattern_type: prefixed,
        principal: "User:bob".into(),
        host: host.into(),
        operation: write,
        permission_type: allow,
    };
    let creations = vec![creation("127.0.0.1"), creation("no address")];
    let results = admin.call(&create_acls::Request { creations }).results;
    let codes: Vec<_> = results.iter().map(|result| result.error_code).collect();
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::INVALID_REQUEST]);
    let listed = json!({"user": "bob", "effect": "allow", "operation": "write",
        "resource": "topic", "name": "ord", "prefix": true, "host": "127.0.0.1"});
    assert_eq!(cluster.admin("acl list bob --json").ok().json(), [listed]);
    admin.create("orders", 1, &[]);
    let mut asking: metadata::Request = metadata_of("orders", false);
    asking.include_topic_authorized_operations = true;
    let rights = cluster.kafka(1, "bob").call(&asking).topics[0].topic_authorized_operations;
    assert_eq!(rights, 1 << write | 1 << 8, "write, and describe with it");

    let filter = |name: Option<&str>, pattern_type_filter| describe_acls::Request {
        resource_type_filter: any,
        resource_name_filter: name.map(Into::into),
        pattern_type_filter,
        operation: any,
        permission_type: any,
        ..Default::default()
    };
    let found = [("orders", matching), ("orders", any), ("ord", any), ("or", matching)]
        .map(|(name, pattern)| admin.call(&filter(Some(name), pattern)).resources.len());
    assert_eq!(found, [1, 0, 1, 0]);
    let deleted = admin.call(&delete_acls::Request { filters: vec![filter(None, any)] });
    assert_eq!(deleted.filter_results[0].matching_acls.len(), 1);
    let left = cluster.admin("acl list --json").ok().json();
    assert_eq!(left.iter().map(|acl| &acl["resource"]).collect::<Vec<_>>(), ["subject"]);
}

fn quotas(cluster: &Secured, admin: &mut Kafka<Tls>) {
    use alter_client_quotas::{Entity, Entry, Op, Request};
    cluster.admin("user quota bob --read 2KiB").ok();
    let entry = |entity_type: &str| Entry {
        entity: vec![Entity { entity_type: entity_type.into(), entity_name: Some("bob".into()) }],
        ops: vec![Op { key: "producer_byte_rate".into(), value: 1000.0.into(), remove: false }],
    };
    let entries = vec![entry("user"), entry("client-id")];
    let altered = admin.call(&Request { entries, validate_only: false }).entries;
    let codes: Vec<_> = altered.iter().map(|entry| entry.error_code).collect();
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::INVALID_REQUEST]);
    let described = admin.call(&describe_client_quotas::Request::default()).entries.unwrap();
    let rates: Vec<_> = described[0].values.iter().map(|it| f64::from(it.value)).collect();
    assert_eq!(rates, [1000.0, 2048.0]);
    assert_eq!(cluster.admin("user list --json").ok().json()[1]["write_bytes_per_second"], 1000);
}
