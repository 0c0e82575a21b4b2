//! Certificates, who counts as a node, and flags that would leave a node exposed.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
    time::UNIX_EPOCH,
};

use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{
    doors::handshake,
    secured::{ADMIN, SECRET, Secured, password},
    support::{asof, scratch_dir, wait_until},
};

/// Whether the peer listener speaks HTTP/2 to a client with the certificate in `identity`.
fn passes_as_a_node(cluster: &Secured, identity: Option<&Path>) -> bool {
    let address = &cluster.node(1).spec.peers[&1];
    let mut tls = handshake(address, &cluster.tls("ca.crt"), identity).unwrap();
    drop(tls.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"));
    tls.read_exact(&mut [0; 9]).is_ok()
}

/// Whether all four of node 1's listeners show the certificate in `pem`.
fn all_show(cluster: &Secured, pem: &[u8]) -> bool {
    let (spec, expected) = (&cluster.node(1).spec, CertificateDer::from_pem_slice(pem).unwrap());
    [&spec.listen, &spec.kafka_listen, &spec.http_listen, &spec.peers[&1]].iter().all(|address| {
        let tls = handshake(address, &cluster.tls("ca.crt"), None).unwrap();
        tls.conn.peer_certificates().unwrap()[0] == expected
    })
}

/// The days that node 1's metrics give a certificate, to the nearest.
fn days_left(cluster: &Secured, certificate: &str) -> u64 {
    let (_, page) = cluster.http(1, Some((ADMIN, &password(ADMIN))), "GET /metrics", "");
    let series = format!("asof_certificate_expiry_time_seconds{{certificate=\"{certificate}\"}} ");
    let at: u64 = page.lines().find_map(|it| it.strip_prefix(&series)).unwrap().parse().unwrap();
    (at - UNIX_EPOCH.elapsed().unwrap().as_secs() + 43_200) / 86_400
}

#[test]
fn only_nodes_pass_as_nodes_and_certificates_change_without_a_restart() {
    let mut cluster = Secured::start(2, &[]);
    let (stranger, client) = (cluster.dir().join("stranger"), cluster.dir().join("client"));
    asof("certs").arg(&stranger).ok();
    fs::create_dir(&client).unwrap();
    for name in ["ca.crt", "ca.key"] {
        fs::copy(cluster.tls(name), client.join(name)).unwrap();
    }
    asof("certs --peer-tls-name some-client").arg(&client).ok();
    assert!(passes_as_a_node(&cluster, Some(&cluster.tls(""))));
    for identity in [None, Some(&*stranger), Some(&*client)] {
        assert!(!passes_as_a_node(&cluster, identity), "{identity:?}");
    }

    let old = fs::read(cluster.tls("tls.crt")).unwrap();
    // First a key of another certificate, and then a pair from another authority.
    for (name, complaint) in [("tls.key", "is not the key of"), ("tls.crt", "nodes would refuse")] {
        fs::copy(stranger.join(name), cluster.tls(name)).unwrap();
        wait_until("the node finds the file wrong", || cluster.log(1).contains(complaint));
        assert!(all_show(&cluster, &old));
    }

    assert_eq!(["clients", "peers"].map(|it| days_left(&cluster, it)), [365, 365]);
    asof("certs --days 9").arg(cluster.tls("")).ok();
    let new = fs::read(cluster.tls("tls.crt")).unwrap();
    assert_ne!(new, old);
    wait_until("every listener shows the new certificate", || all_show(&cluster, &new));
    assert_eq!(["clients", "peers"].map(|it| days_left(&cluster, it)), [9, 9]);
    assert!(days_left(&cluster, "authority") > 365);
    cluster.node_mut(2).restart().unwrap();
    cluster.admin("status --wait").ok();
    let distrustful =
        cluster.admin("status --timeout 1s").env("ASOF_TLS_CA", stranger.join("ca.crt"));
    distrustful.run().exits(1);
}

#[test]
fn a_node_does_not_start_less_secure_than_its_flags_suggest() {
    // An address for documentation, which no machine has. So nothing here ever listens beyond
    // loopback.
    const FAR: &str = "192.0.2.1:1";
    let scratch = scratch_dir();
    let dir = scratch.path().to_str().unwrap();
    asof("certs").arg(scratch.path().join("a")).ok();
    asof("certs").arg(scratch.path().join("b")).ok();
    fs::write(scratch.path().join("password"), SECRET).unwrap();
    let tls = "--tls-cert @/a/tls.crt --tls-key @/a/tls.key";
    let auth = "--auth --admin-password-file @/password";
    for (flags, status, complaint) in [
        (format!("--listen {FAR} {tls}"), 2, "(--listen) could read, change and delete"),
        (format!("--kafka-listen {FAR}"), 2, "add --auth, or --allow-unauthenticated"),
        (format!("--http-listen {FAR}"), 2, "(--http-listen) could"),
        (format!("--id 1 --peers 1={FAR}"), 2, "add --peer-tls-ca, or"),
        (format!("--listen {FAR} --allow-unauthenticated"), 1, "cannot listen on"),
        (format!("--listen {FAR} {tls} {auth}"), 1, "cannot listen on"),
        (auth.to_owned(), 2, "--auth needs --tls-cert"),
        (format!("{tls} --auth"), 2, "give --admin-password-file, or set ASOF_ADMIN_PASSWORD"),
        (format!("{tls} --admin-password-file @/password"), 2, "no effect without --auth"),
        (format!("--id 1 --peers 1=127.0.0.1:1 {tls} {auth}"), 2, "anyone could pass as a node"),
        ("--tls-cert @/a/tls.crt".to_owned(), 2, "go together"),
        ("--tls-cert @/a/tls.crt --tls-key @/b/tls.key".to_owned(), 2, "is not the key of"),
        ("--tls-cert @/a/tls.crt --tls-key @/password".to_owned(), 2, "not a PEM private key"),
        ("--tls-cert @/password --tls-key @/a/tls.key".to_owned(), 2, "not a PEM certificate"),
        (format!("{tls} --peer-tls-ca @/b/ca.crt"), 2, "other nodes would refuse"),
        (format!("{tls} --peer-tls-ca @/a/ca.crt --peer-tls-name x"), 2, "other nodes would"),
    ] {
        let words = ["serve", "--data", "@/data"].into_iter().chain(flags.split(' '));
        let mut serve = words.fold(asof(""), |serve, word| serve.arg(word.replace('@', dir)));
        for variable in ["ASOF_LISTEN", "ASOF_KAFKA_LISTEN", "ASOF_HTTP_LISTEN"] {
            serve = serve.env(variable, "127.0.0.1:0");
        }
        assert!(!serve.run().exits(status).says(complaint).stderr.contains(SECRET));
    }
    assert!(!asof("serve --help").env("ASOF_ADMIN_PASSWORD", SECRET).ok().text().contains(SECRET));
}
