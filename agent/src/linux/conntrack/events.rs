//! The kernel's events about connections that open and close.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::socket::{NetlinkAddr, bind, setsockopt, sockopt};
use rtnetlink::packet_core::NetlinkBuffer;
use socket2::{SockFilter, Socket};
use tokio::io::unix::AsyncFd;

use super::entry::{self, ESTABLISHED, LAST_ACK};
use crate::linux::netfilter::{self, Reply};
use crate::linux::wire::register;
use crate::model::flow::Entry;

/// Room for about a second of events at 10,000 new connections a second.
const BUFFER: usize = 16 << 20;
const MOST_AT_ONCE: usize = 8192;

pub struct Events(AsyncFd<Arc<Socket>>);

/// Drops the changes of state that neither open nor close a connection, which are most of them.
fn filter() -> [SockFilter; 13] {
    use libc::{
        BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K,
        BPF_LD, BPF_LDX, BPF_MISC, BPF_RET, BPF_TAX,
    };
    const FIRST_ATTRIBUTE: u32 = 20;
    const PROTOINFO: u32 = 4;
    /// In `CTA_PROTOINFO`, the state is the first attribute of the first attribute.
    const STATE: u32 = 12;
    let step = |code: u32, value: u32| SockFilter::new(code as u16, 0, 0, value);
    let jump = |test: u32, value: u32, yes, no| {
        SockFilter::new((BPF_JMP | test | BPF_K) as u16, yes, no, value)
    };
    // The low byte of the message's type, which is 0 for a change and 2 for a deletion.
    let kind = if cfg!(target_endian = "little") { 4 } else { 5 };
    [
        step(BPF_LD | BPF_B | BPF_ABS, kind),
        jump(BPF_JEQ, 0, 0, 10),
        step(BPF_LD | BPF_IMM, FIRST_ATTRIBUTE),
        step(BPF_LDX | BPF_IMM, PROTOINFO),
        step(BPF_LD | BPF_B | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR) as u32),
        jump(BPF_JEQ, 0, 5, 0),
        step(BPF_ALU | BPF_ADD | BPF_K, STATE),
        step(BPF_MISC | BPF_TAX, 0),
        step(BPF_LD | BPF_B | BPF_IND, 0),
        jump(BPF_JEQ, ESTABLISHED.into(), 2, 0),
        jump(BPF_JGT, LAST_ACK.into(), 1, 0),
        step(BPF_RET | BPF_K, 0),
        step(BPF_RET | BPF_K, u32::MAX),
    ]
}

impl Events {
    pub fn open() -> io::Result<Self> {
        let socket = netfilter::socket()?;
        socket.set_nonblocking(true)?;
        if setsockopt(&socket, sockopt::RcvBufForce, &BUFFER).is_err() {
            socket.set_recv_buffer_size(BUFFER)?;
        }
        socket.attach_filter(&filter())?;
        let groups =
            1 << (libc::NFNLGRP_CONNTRACK_UPDATE - 1) | 1 << (libc::NFNLGRP_CONNTRACK_DESTROY - 1);
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        register(socket.into()).map(Self)
    }

    /// Completes when an event is waiting. It may be cancelled.
    pub async fn readable(&self) {
        if let Ok(mut ready) = self.0.readable().await {
            ready.clear_ready();
        }
    }

    /// Returns whether more may be waiting. An error means that events were lost.
    pub fn read(&self, mut each: impl FnMut(Entry)) -> io::Result<bool> {
        let mut buffer = [0; 2048];
        for _ in 0..MOST_AT_ONCE {
            let length = match self.0.get_ref().as_ref().read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                result => result?,
            };
            // An event with a port was caused by a program, such as this one when it replaces an
            // entry.
            if NetlinkBuffer::new_checked(&buffer[..length])
                .is_ok_and(|packet| packet.port_number() == 0)
            {
                entry::read(&Reply(&buffer[..length])).into_iter().for_each(&mut each);
            }
        }
        Ok(true)
    }
}
