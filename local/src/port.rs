//! Loopback ports that stay free while their node is down.
//!
//! Invariant: two live [`Port`]s never have the same number, even in different
//! processes. The lock is a UDP socket of that number, which leaves TCP free
//! and which the kernel releases however its owner dies. Numbers come from
//! outside the ephemeral range, so that no outgoing connection takes one
//! between a node's death and its restart.

use std::{
    fmt, fs, io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::RangeInclusive,
};

use rand::seq::IndexedRandom;
use tokio::net::TcpSocket;

/// Most well-known services listen below this.
const LOWEST: u16 = 12_000;
const ATTEMPTS: usize = 1_000;

/// A TCP port on 127.0.0.1, reserved until dropped. Displays as `HOST:PORT`.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port that nothing listens on.
    pub fn reserve() -> io::Result<Self> {
        let ephemeral = ephemeral_range();
        let mut numbers: Vec<u16> = (LOWEST..=u16::MAX).collect();
        if numbers.iter().any(|number| !ephemeral.contains(number)) {
            numbers.retain(|number| !ephemeral.contains(number));
        }
        for _ in 0..ATTEMPTS {
            let Some(&number) = numbers.choose(&mut rand::rng()) else { break };
            match Self::claim(number) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                outcome => return outcome,
            }
        }
        Err(io::Error::new(io::ErrorKind::AddrInUse, "found no free port on 127.0.0.1"))
    }

    /// The address to listen on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    fn claim(number: u16) -> io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address)?;
        // The probe never listens: a child that another thread is spawning
        // holds a copy until it execs, and a listening copy would block the node.
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self { address, _lock: lock })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// Linux's setting, or else a range that covers every other system's default.
fn ephemeral_range() -> RangeInclusive<u16> {
    let configured = || {
        let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
        let mut bounds = text.split_whitespace().map(str::parse);
        Some(bounds.next()?.ok()?..=bounds.next()?.ok()?)
    };
    configured().unwrap_or(32_768..=u16::MAX)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_reserved_port_can_be_listened_on_but_not_reserved_again() {
        let port = Port::reserve().unwrap();
        let again = Port::claim(port.address().port());
        assert_eq!(again.unwrap_err().kind(), io::ErrorKind::AddrInUse);
        TcpListener::bind(port.address()).unwrap();
    }

    #[test]
    fn a_port_with_a_listener_is_not_reserved() {
        let port = Port::reserve().unwrap();
        let listener = TcpListener::bind(port.address()).unwrap();
        drop(port);
        let claimed = Port::claim(listener.local_addr().unwrap().port());
        assert_eq!(claimed.unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
