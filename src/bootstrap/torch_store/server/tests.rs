use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use super::super::TorchStore;
use super::super::deadline::Deadline;
use super::super::dial::{LONGEST_SILENCE, detect_silence};
use super::super::handshake::{self, Challenge, GREETING, REFUSED, Side};
use super::super::protocol::{self, read_bytes, read_number};
use super::super::tests::check_batches_and_waits;
use super::super::wire::Wire;
use super::*;
use crate::bootstrap::store::tests::check_contract;
use crate::bootstrap::store::{Store, scoped_name};
use crate::error::{ErrorKind, Result};

const SHORT: Duration = Duration::from_millis(200);
const LONG: Duration = Duration::from_secs(60);

fn secret() -> Secret {
    Secret::new(b"s")
}

struct Fixture {
    server: Server,
    warnings: Receiver<String>,
}

impl Fixture {
    fn new() -> Fixture {
        Self::limited(|_| {})
    }

    fn limited(change: impl FnOnce(&mut Limits)) -> Fixture {
        let mut limits = Limits::default();
        change(&mut limits);
        let (sender, warnings) = mpsc::channel();
        let warn = move |warning: &str| drop(sender.send(warning.to_owned()));
        let address = "127.0.0.1:0".parse().unwrap();
        let server = Server::start_with(address, &secret(), limits, warn).unwrap();
        Fixture { server, warnings }
    }

    fn connect(&self, scope: &str, secret: &Secret, timeout: Duration) -> Result<TorchStore> {
        let port = self.server.address().port();
        TorchStore::connect_with_secret("127.0.0.1", port, scope, secret, timeout)
    }

    fn store(&self, scope: &str) -> TorchStore {
        self.connect(scope, &secret(), LONG).unwrap()
    }

    fn stranger(&self) -> TcpStream {
        let stream = TcpStream::connect(self.server.address()).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream
    }

    /// A connection that has passed the handshake.
    fn wire(&self) -> Wire {
        let mut wire = Wire::new(self.stranger(), Deadline::after(LONG)).unwrap();
        assert!(handshake::authenticate(&mut wire, &secret()).unwrap());
        wire
    }

    fn expect_warning(&self, part: &str) {
        let warning = self.warnings.recv_timeout(LONG).unwrap();
        assert!(warning.contains(part), "{warning}");
    }
}

/// What the server sends before it closes the connection.
fn last_words(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    bytes
}

fn read(wire: &mut Wire, key: &str) -> Vec<u8> {
    wire.send(&protocol::multi_get(&[key.into()])).unwrap();
    read_bytes(wire).unwrap()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG);
        thread::sleep(SHORT / 20);
    }
}

#[test]
fn it_keeps_the_contract() {
    let fixture = Fixture::new();
    let port = fixture.server.address().port();
    let open = |scope: &str| {
        TorchStore::connect_with_secret("127.0.0.1", port, scope, &secret(), LONG).unwrap()
    };
    check_contract(open);
    check_batches_and_waits(open);
}

#[test]
fn a_wrong_secret_is_named() {
    let fixture = Fixture::new();
    let error = fixture.connect("job", &Secret::new(b"t"), LONG).err();
    let message = error.unwrap().to_string();
    assert!(message.starts_with("the launcher's store at"), "{message}");
    assert!(
        message.contains("refused this LUA_NCCL_SECRET"),
        "{message}"
    );
    assert_eq!(fixture.server.requests_served(), 0);
}

#[test]
fn a_client_without_the_secret_reads_and_writes_nothing() {
    let fixture = Fixture::new();
    let mut member = fixture.wire();
    member.send(&protocol::set("key", b"private")).unwrap();
    assert_eq!(read(&mut member, "key"), b"private");
    let requests = [
        protocol::validate(),
        protocol::multi_get(&["key".into()]),
        protocol::set("key", b"overwritten"),
    ]
    .concat();

    let mut plain = fixture.stranger();
    plain.write_all(&requests).unwrap();
    assert_eq!(last_words(&mut plain), b"");

    let greet = |stream: &mut TcpStream| {
        stream
            .write_all(&[&GREETING[..], &[0; 32]].concat())
            .unwrap();
        Challenge {
            client_nonce: [0; 32],
            server_nonce: handshake::read_greeting(stream).unwrap(),
        }
    };
    let other_connections_proof = greet(&mut fixture.stranger()).prove(&secret(), Side::Client);
    let mut replaying = fixture.stranger();
    greet(&mut replaying);
    let proof_and_requests = [&other_connections_proof[..], &requests].concat();
    replaying.write_all(&proof_and_requests).unwrap();
    assert_eq!(last_words(&mut replaying), [REFUSED]);

    assert_eq!(read(&mut member, "key"), b"private");
}

#[test]
fn a_server_without_the_secret_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let impostor = thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client
            .write_all(&[&GREETING[..], &[1; 65]].concat())
            .unwrap();
        last_words(&mut client)
    });
    let error = TorchStore::connect_with_secret("127.0.0.1", port, "job", &secret(), LONG).err();
    let message = error.unwrap().to_string();
    assert!(message.contains("does not know the secret"), "{message}");
    let greeting_nonce_and_proof = GREETING.len() + 32 + 32;
    assert_eq!(impostor.join().unwrap().len(), greeting_nonce_and_proof);
}

#[test]
fn only_kept_keys_outlive_their_connection() {
    let fixture = Fixture::new();
    let (mut writer, mut reader) = (fixture.wire(), fixture.wire());
    for key in ["a", "a.kept", "taken over"] {
        writer.send(&protocol::set(key, b"1")).unwrap();
    }
    assert_eq!(read(&mut writer, "a"), b"1");
    reader.send(&protocol::add("taken over", 4)).unwrap();
    assert_eq!(read_number(&mut reader).unwrap(), 5);
    drop(writer);
    eventually(|| read(&mut reader, "a").is_empty());
    assert_eq!(read(&mut reader, "a.kept"), b"1");
    assert_eq!(read(&mut reader, "taken over"), b"5");
}

#[test]
fn a_wait_takes_the_same_few_requests_for_any_number_of_keys() {
    let fixture = Fixture::new();
    let (mut waiter, mut writer) = (fixture.store("job"), fixture.store("job"));
    let keys: Vec<_> = (0..4096).map(|rank| format!("rank.{rank}")).collect();
    for key in &keys {
        if key.ends_with("000") {
            assert_eq!(waiter.wait(&keys, Duration::ZERO).unwrap(), None);
        }
        assert!(writer.claim(key, b"here").unwrap());
    }
    assert_eq!(waiter.wait(&keys, LONG).unwrap().unwrap().len(), keys.len());
    // Each client opens with one request. The waiter then reads, waits and reads again.
    assert_eq!(fixture.server.requests_served(), keys.len() as u64 + 2 + 3);
}

#[test]
fn one_write_wakes_every_waiter() {
    let fixture = Fixture::new();
    let keys = ["table".to_owned()];
    let mut waiters: Vec<_> = (0..200).map(|_| fixture.store("job")).collect();
    for waiter in &mut waiters {
        assert_eq!(waiter.wait(&keys, Duration::ZERO).unwrap(), None);
    }
    let table = vec![7; 100_000];
    let mut writer = fixture.store("job");
    writer.set("table", &table).unwrap();
    for waiter in &mut waiters {
        assert_eq!(waiter.wait(&keys, LONG).unwrap().unwrap()[0], table);
    }
}

#[test]
fn a_full_table_cuts_the_writer_off_and_serves_the_others() {
    let few_keys: fn(&mut Limits) = |limits| limits.keys = 2;
    for limit in [few_keys, |limits| limits.bytes = 2500] {
        let fixture = Fixture::limited(limit);
        let (mut first, mut second) = (fixture.store("job"), fixture.store("job"));
        for _ in 0..3 {
            first.set("a", &[1; 1000]).unwrap();
        }
        second.set("b", &[2; 1000]).unwrap();
        let error = second.set("c", &[3; 1000]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        fixture.expect_warning("the store is full");
        first.set("c", &[3; 1000]).unwrap();
    }
}

#[test]
fn kept_keys_of_an_abandoned_scope_make_room() {
    let mut table = table::Table::new(Limits {
        keys: 4,
        ..Limits::default()
    });
    let key = |scope, key| scoped_name(scope, key).unwrap().into_bytes();
    let (live, abandoned) = (key("live", "a.kept"), key("abandoned", "a.kept"));
    table.set(0, &live, b"x").unwrap();
    table.set(0, &abandoned, b"x").unwrap();
    table.disconnect(0);
    table.set(1, &key("live", "rank.0"), b"x").unwrap();
    table.set(1, &key("live", "rank.1"), b"x").unwrap();
    assert!(table.get(&abandoned).is_some());
    table.set(1, &key("live", "rank.2"), b"x").unwrap();
    assert!(table.get(&abandoned).is_none());
    assert!(table.get(&live).is_some());
}

#[test]
fn a_malformed_request_cuts_its_client_off() {
    let fixture = Fixture::new();
    let add_to_text = [protocol::set("k", b"text"), protocol::add("k", 1)].concat();
    for (request, reason) in [
        (protocol::delete_key(&"k".repeat(257)), "a key of 257 bytes"),
        (vec![99], "unknown request 99"),
        (add_to_text, "holds no number"),
    ] {
        let mut wire = fixture.wire();
        wire.send(&request).unwrap();
        fixture.expect_warning(reason);
        assert!(read_number(&mut wire).is_err());
    }
}

#[test]
fn a_client_that_takes_no_replies_is_not_served_further() {
    let fixture = Fixture::new();
    let mut wire = fixture.wire();
    let value = vec![7; 1 << 20];
    wire.send(&protocol::set("k", &value)).unwrap();
    let request = protocol::multi_get(&["k".into()]);
    wire.send(&request.repeat(200)).unwrap();
    thread::sleep(SHORT);
    assert!(fixture.server.requests_served() < 100);
    assert_eq!(fixture.store("job").get("other").unwrap(), None);
    for _ in 0..200 {
        assert!(read_bytes(&mut wire).unwrap() == value);
    }
}

#[test]
fn slow_strangers_and_stalled_requests_are_cut_off_but_idle_clients_stay() {
    let fixture = Fixture::limited(|limits| {
        limits.handshake_time = 5 * SHORT;
        limits.stall_time = SHORT;
    });
    let (mut idle, mut stalled) = (fixture.store("job"), fixture.wire());
    stalled.send(&protocol::set("k", b"value")[..12]).unwrap();
    assert_eq!(last_words(&mut fixture.stranger()), b"");
    fixture.expect_warning("stalled in the middle of a request");
    assert!(read_number(&mut stalled).is_err());
    assert_eq!(idle.get("k").unwrap(), None);
}

#[test]
fn a_crowd_of_strangers_does_not_keep_a_client_out() {
    let fixture = Fixture::limited(|limits| {
        limits.strangers = 2;
        limits.handshake_time = 2 * LONG;
    });
    let mut strangers = [(); 2].map(|()| fixture.stranger());
    assert_eq!(fixture.store("job").get("k").unwrap(), None);
    assert_eq!(last_words(&mut strangers[0]), b"");
}

#[test]
fn a_connection_over_the_limit_waits_for_another_to_close() {
    let fixture = Fixture::limited(|limits| limits.connections = 1);
    let first = fixture.store("job");
    let error = fixture.connect("job", &secret(), SHORT).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    fixture.expect_warning("has 1 connections");
    drop(first);
    assert_eq!(fixture.store("job").get("k").unwrap(), None);
}

#[test]
fn the_kernel_is_asked_to_end_a_silent_connection() {
    let fixture = Fixture::new();
    let stream = fixture.stranger();
    detect_silence(&stream).unwrap();
    assert!(sockopt::socket_keepalive(&stream).unwrap());
    let milliseconds = sockopt::tcp_user_timeout(&stream).unwrap();
    assert_eq!(u128::from(milliseconds), LONGEST_SILENCE.as_millis());
}

#[test]
fn a_server_that_has_stopped_listening_serves_its_clients_and_frees_its_port() {
    let fixture = Fixture::new();
    let mut store = fixture.store("job");
    store.set("k", b"old").unwrap();
    fixture.server.stop_listening();
    let next = Server::start(fixture.server.address(), &secret()).unwrap();
    assert_eq!(fixture.store("job").get("k").unwrap(), None);
    assert!(next.requests_served() > 0);
    assert_eq!(store.get("k").unwrap().unwrap(), b"old");
}
