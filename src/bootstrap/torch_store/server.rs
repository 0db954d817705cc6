//! The store that `lua-nccl run` serves to a job on several nodes.
//!
//! One thread serves all clients. It differs from PyTorch's server in three ways: a client must
//! first prove that it knows the secret, everything has a [limit](Limits), and a key that is not
//! kept vanishes with the connection that wrote it, which is how ranks learn of a death.

mod event_loop;
mod limits;
mod outbox;
mod session;
mod table;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;

use event_loop::EventLoop;
pub use limits::Limits;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{self, Shutdown};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::handshake::Secret;
use crate::threads;

/// A running server. Dropping it closes every connection.
///
/// ```
/// use std::time::Duration;
///
/// use nccl_core::bootstrap::store::Store;
/// use nccl_core::bootstrap::torch_store::{Secret, Server, TorchStore};
///
/// let secret = Secret::new(b"known to the job alone");
/// let server = Server::start("127.0.0.1:0".parse()?, &secret)?;
/// let (port, timeout) = (server.address().port(), Duration::from_secs(10));
/// let mut store = TorchStore::connect_with_secret("127.0.0.1", port, "job", &secret, timeout)?;
/// assert_eq!(store.get("rank.0")?, None);
/// assert!(server.requests_served() > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
}

/// What the server's thread and its owner both use.
struct Shared {
    listener: TcpListener,
    is_listening: AtomicBool,
    /// An eventfd that ends the thread.
    stop: OwnedFd,
    requests_served: AtomicU64,
}

impl Server {
    /// Listens on `address` alone, whose port may be 0 for any free one. Each client takes a file
    /// descriptor, so this raises the process's soft limit on those to the hard one.
    pub fn start(address: SocketAddr, secret: &Secret) -> io::Result<Server> {
        Self::start_with(address, secret, Limits::default(), |_| {})
    }

    /// As [`Server::start`]. The server's thread tells `warn` when a limit hurts the job itself.
    pub fn start_with(
        address: SocketAddr,
        secret: &Secret,
        limits: Limits,
        warn: impl Fn(&str) + Send + 'static,
    ) -> io::Result<Server> {
        raise_descriptor_limit();
        let listener = TcpListener::bind(address)?;
        // All ranks connect at once, so the backlog is the longest that the kernel allows.
        net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared {
            listener,
            is_listening: AtomicBool::new(true),
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            requests_served: AtomicU64::new(0),
        });
        let event_loop = EventLoop::new(shared.clone(), secret.clone(), limits, Box::new(warn))?;
        let thread = threads::start("nccl-server", || event_loop.run())?;
        Ok(Server {
            address,
            shared,
            thread: Some(thread),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many requests all clients have made. One that names many keys counts once, and the
    /// handshake does not count.
    pub fn requests_served(&self) -> u64 {
        self.shared.requests_served.load(Ordering::Relaxed)
    }

    /// Frees the port for another server. The clients that are connected are still served.
    pub fn stop_listening(&self) {
        self.shared.is_listening.store(false, Ordering::SeqCst);
        // This fails only if it has been done before.
        let _ = net::shutdown(&self.shared.listener, Shutdown::Read);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let is_told = rustix::io::write(&self.shared.stop, &1_u64.to_ne_bytes()).is_ok();
        if is_told && let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // The old limit may do. If it does not, the server says so when it runs out.
    let _ = setrlimit(Resource::Nofile, limit);
}

#[cfg(test)]
mod tests;
