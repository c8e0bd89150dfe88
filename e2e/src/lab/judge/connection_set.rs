//! Long-lived TCP connections, and whether they survive.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::lab::net;
use crate::lab::traffic::{self, Answer};
use crate::lab::wait::{millis, seconds};

/// This time allows for several retransmissions.
const PATIENCE: Duration = seconds(20);

pub struct Member {
    stream: BufReader<TcpStream>,
    /// The first answer. Every later one must be the same.
    pub answer: Answer,
}

/// Connections that say nothing until they are asked.
#[derive(Default)]
pub struct ConnectionSet(pub Vec<Member>);

/// Connections that each ask again as soon as they are answered.
pub struct BusyConnections {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<io::Result<Duration>>>,
}

fn read_answer(stream: &mut BufReader<TcpStream>) -> io::Result<Answer> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    Ok(Answer::parse(&line).ok_or(io::ErrorKind::UnexpectedEof)?)
}

impl Member {
    /// Connects from the network namespace of the calling thread.
    pub fn open(to: SocketAddr) -> io::Result<Self> {
        let mut stream = TcpStream::connect_timeout(&to, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"?")?;
        let mut stream = BufReader::with_capacity(128, stream);
        Ok(Self { answer: read_answer(&mut stream)?, stream })
    }

    /// Asks for this many answers at once. Returns their bytes.
    pub fn fetch(&mut self, count: usize) -> io::Result<u64> {
        self.stream.get_mut().write_all(&vec![b'?'; count])?;
        (0..count).try_for_each(|_| self.hear())?;
        Ok((count * (self.answer.node.len() + self.answer.client.len() + 2)) as u64)
    }

    /// The same without checking them, which would cost more than to send them.
    pub fn download(&mut self, count: usize) -> io::Result<u64> {
        self.stream.get_mut().write_all(&vec![b'?'; count])?;
        let mut answers = vec![0; count * (self.answer.node.len() + self.answer.client.len() + 2)];
        self.stream.read_exact(&mut answers)?;
        Ok(answers.len() as u64)
    }

    fn ask(&mut self) -> io::Result<()> {
        self.stream.get_mut().write_all(b"?")
    }

    fn hear(&mut self) -> io::Result<()> {
        if read_answer(&mut self.stream)? == self.answer {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }
}

impl ConnectionSet {
    /// Opens `count` connections to each address.
    pub fn open(from: &str, addresses: &[&str], port: u16, count: usize) -> Self {
        let targets = addresses
            .iter()
            .flat_map(|address| std::iter::repeat_n(traffic::at(address, port), count));
        Self(net::on(from, || {
            targets.map(|to| Member::open(to).expect("a connection opens")).collect()
        }))
    }

    /// Closes the connections to the pod on this node.
    pub fn without(mut self, node: &str) -> Self {
        self.0.retain(|member| member.answer.node != node);
        self
    }

    /// Asks on every connection at once. Returns what has gone wrong on each that does not answer.
    pub fn failures(&mut self) -> Vec<io::ErrorKind> {
        let asked = self.0.iter_mut().map(Member::ask).collect::<Vec<_>>();
        let deadline = Instant::now() + PATIENCE;
        let hear = |(member, asked): (&mut Member, io::Result<()>)| {
            member.stream.get_ref().set_read_timeout(Some(
                deadline.saturating_duration_since(Instant::now()).max(millis(1)),
            ))?;
            asked.and_then(|()| member.hear())
        };
        self.0
            .iter_mut()
            .zip(asked)
            .map(hear)
            .filter_map(|result| Some(result.err()?.kind()))
            .collect()
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert!(!self.0.is_empty());
        assert_eq!(self.failures(), [], "of {} connections", self.0.len());
    }

    #[track_caller]
    pub fn assert_reset(mut self) {
        assert_eq!(self.failures(), vec![io::ErrorKind::ConnectionReset; self.0.len()]);
    }

    /// Every connection is reset although its client only waits.
    #[track_caller]
    pub fn assert_reset_unasked(mut self) {
        assert!(!self.0.is_empty());
        for member in &mut self.0 {
            assert_eq!(
                member.hear().map_err(|error| error.kind()),
                Err(io::ErrorKind::ConnectionReset)
            );
        }
    }

    pub fn keep_busy(self) -> BusyConnections {
        let stop = Arc::<AtomicBool>::default();
        let start = |mut member: Member| {
            let stop = stop.clone();
            thread::spawn(move || {
                let mut longest = Duration::ZERO;
                loop {
                    let is_last = stop.load(Ordering::Relaxed);
                    let asked = Instant::now();
                    member.ask()?;
                    member.hear()?;
                    longest = longest.max(asked.elapsed());
                    if is_last {
                        return Ok(longest);
                    }
                    thread::sleep(millis(10));
                }
            })
        };
        BusyConnections { threads: self.0.into_iter().map(start).collect(), stop }
    }
}

impl BusyConnections {
    /// Each connection's longest stall, or what has ended it.
    pub fn finish(self) -> Vec<io::Result<Duration>> {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_alive(self) {
        let results = self.finish();
        assert!(!results.is_empty() && results.iter().all(Result::is_ok), "{results:?}");
    }
}
