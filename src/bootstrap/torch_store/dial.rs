//! Making a TCP connection by a deadline, and noticing when its other end has gone.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::net::sockopt;

use super::deadline::{Deadline, LONGEST_BLOCK};
use crate::threads;
use crate::wait;

/// An address that drops packets must leave time for the host's other addresses.
const TIMEOUT_PER_ADDRESS: Duration = Duration::from_secs(5);
/// A machine that acknowledges nothing for this long is lost.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// Has the kernel end the connection after [`LONGEST_SILENCE`]. The other machine's kernel answers
/// the probes, so a process that is busy or stopped keeps its connection.
pub fn detect_silence(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_user_timeout(stream, LONGEST_SILENCE.as_millis() as u32)?;
    Ok(())
}

/// Tries each of the host's addresses once.
fn connect(host: &str, port: u16, deadline: Deadline) -> io::Result<TcpStream> {
    let mut cause = io::Error::other("the name has no address");
    for address in (host, port).to_socket_addrs()? {
        let timeout = deadline.time_left()?.min(TIMEOUT_PER_ADDRESS);
        match TcpStream::connect_timeout(&address, timeout) {
            // A socket that connects to a free port of this machine can be given that very port,
            // and reach itself.
            Ok(stream) if stream.local_addr()? == address => {
                cause = io::ErrorKind::ConnectionRefused.into();
            }
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => cause = error,
        }
    }
    Err(cause)
}

/// The resolver takes no deadline and neither it nor `connect` ends at a Ctrl-C, so they run on a
/// thread that can be abandoned.
pub fn connect_on_thread(host: &str, port: u16, deadline: Deadline) -> io::Result<TcpStream> {
    // An IPv6 address may come in brackets, which the resolver does not take.
    let host = host
        .trim_start_matches('[')
        .trim_end_matches(']')
        .to_owned();
    let (sender, receiver) = mpsc::channel();
    threads::start("nccl-dial", move || {
        sender.send(connect(&host, port, deadline))
    })?;
    wait::until_io(|| {
        let timeout = deadline.time_left()?.min(LONGEST_BLOCK);
        match receiver.recv_timeout(timeout) {
            Ok(outcome) => outcome.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(io::Error::other("the thread that was dialling ended"))
            }
        }
    })
}
