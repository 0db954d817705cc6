//! A TCP connection on which everything has a deadline, looking up the host included.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// An address that drops packets must leave time for the host's other addresses.
const ONE_ADDRESS: Duration = Duration::from_secs(5);

pub struct Connection {
    /// `None` after a failure, since the next reply could not be told from the rest of the last one.
    stream: Option<TcpStream>,
    place: String,
    timeout: Duration,
}

impl Connection {
    pub fn open(host: &str, port: u16, timeout: Duration) -> Result<Connection> {
        let place = format!("PyTorch's store at {host}:{port} (MASTER_ADDR and MASTER_PORT)");
        let deadline = Deadline::after(timeout);
        let mut obstacle = io::Error::from(io::ErrorKind::TimedOut);
        while let Ok(left) = deadline.left() {
            match dial(host, port, deadline) {
                Ok(stream) => return Ok(Connection { stream: Some(stream), place, timeout }),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
                Err(error) => obstacle = error,
            }
            thread::sleep(RETRY_PAUSE.min(left));
        }
        let message = format!("could not reach {place} in {} s: {obstacle}", timeout.as_secs_f64());
        Err(Error::new(ErrorKind::Timeout, message))
    }

    pub fn shorten_timeout(&mut self, limit: Duration) {
        self.timeout = self.timeout.min(limit);
    }

    /// Sends `request` and lets `parse` read the reply, all within one timeout.
    pub fn exchange<T>(&mut self, request: &[u8], parse: impl FnOnce(&mut dyn Read) -> io::Result<T>) -> Result<T> {
        let Some(stream) = &self.stream else {
            return Err(Error::new(ErrorKind::PeerLost, format!("the connection to {} is broken", self.place)));
        };
        let mut timed = Timed { stream, deadline: Deadline::after(self.timeout) };
        timed.write_all(request).and_then(|()| parse(&mut timed)).map_err(|error| {
            self.stream = None;
            self.explain(&error)
        })
    }

    fn explain(&self, error: &io::Error) -> Error {
        let (kind, what) = match error.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {
                (ErrorKind::Timeout, format!("did not answer in {} s", self.timeout.as_secs_f64()))
            }
            io::ErrorKind::InvalidData => (ErrorKind::Io, format!("is some other service: {error}")),
            _ => (ErrorKind::PeerLost, format!("closed the connection: {error}")),
        };
        Error::new(kind, format!("{} {what}", self.place))
    }
}

#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    length: Duration,
}

impl Deadline {
    fn after(length: Duration) -> Deadline {
        Deadline { start: Instant::now(), length }
    }

    fn left(self) -> io::Result<Duration> {
        let left = self.length.saturating_sub(self.start.elapsed());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

/// A socket's own timeout starts again with each byte. This one does not.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Deadline,
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.deadline.left()?))?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.deadline.left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn dial(host: &str, port: u16, deadline: Deadline) -> io::Result<TcpStream> {
    let mut obstacle = io::Error::other("the name has no address");
    for address in resolve(host, port, deadline)? {
        match TcpStream::connect_timeout(&address, deadline.left()?.min(ONE_ADDRESS)) {
            // Dialling a free port of this machine can pick that very port to dial from, and connect to itself.
            Ok(stream) if stream.local_addr()? == address => obstacle = io::ErrorKind::ConnectionRefused.into(),
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => obstacle = error,
        }
    }
    Err(obstacle)
}

/// The resolver takes no deadline, so it runs on a thread that can be given up.
fn resolve(host: &str, port: u16, deadline: Deadline) -> io::Result<Vec<SocketAddr>> {
    let host = host.trim_start_matches('[').trim_end_matches(']').to_owned();
    if let Ok(address) = host.parse() {
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send((host, port).to_socket_addrs().map(Vec::from_iter)))?;
    receiver.recv_timeout(deadline.left()?).map_err(|_| io::ErrorKind::TimedOut)?
}
