//! Control-plane addresses in the DaemonSet's agent: taking them over from the static pod, judging whether this
//! node can serve them, and choosing the load balancer's backends.

pub mod bootstrap;
pub mod handover;
pub mod manifest;
pub mod readiness;
mod routers;

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use holdfast_cluster::monitor::Metric;
use holdfast_cluster::time::Time;
use holdfast_crds::assignment::{Api, Backend};
use holdfast_crds::{Address, Family, Purpose};

use self::handover::{LOOK_EVERY, Lock, NODE};
use self::readiness::{Access, Checks};
use crate::bgp::Peer;
use crate::firewall::Balancer;
use crate::host::Host;
use crate::member::Member;
use crate::ownership::Standing;

/// Shorter than the time for which routers keep the static pod's routes.
const TRIAL: Duration = Duration::from_secs(6);
const AT_REST: Duration = Duration::from_secs(1);

/// Where this node's own API server is checked.
fn local_server(address: Address, port: u16) -> SocketAddr {
    let ip: IpAddr =
        if address.family() == Family::IPv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    SocketAddr::new(ip, port)
}

#[derive(Default)]
struct Front {
    announced: Option<File>,
    acting: Option<File>,
    /// It is announced by BGP.
    routed: bool,
    /// By when a session must be up, or the address goes back to the static pod.
    trial: Option<Time>,
    /// The peers with which that has happened.
    failed_with: Vec<Peer>,
    /// The backends in the kernel's rules.
    serving: Vec<SocketAddr>,
    reported: Vec<Backend>,
}

pub struct ControlPlane {
    state_dir: PathBuf,
    pub checks: Checks,
    fronts: BTreeMap<Address, Front>,
    /// When [`Self::review`] is needed even if nothing is seen to change.
    pub due: Option<Time>,
    informed: Option<File>,
    /// Until then a static pod that has been handed a routed address is about to open its sessions.
    handing_back: Time,
    pod_speaks: (Time, bool),
}

#[derive(Default)]
pub struct Balancing {
    pub balancers: Vec<Balancer>,
    /// Fronts and backends whose connections must end once the new rules are in place.
    pub dropped: Vec<(SocketAddr, SocketAddr)>,
}

impl ControlPlane {
    pub fn new(state_dir: PathBuf, access: Access) -> Self {
        Self {
            state_dir,
            checks: Checks::new(access),
            fronts: BTreeMap::new(),
            due: None,
            informed: None,
            handing_back: Time::ZERO,
            pod_speaks: (Time::ZERO, false),
        }
    }

    pub fn notice(&mut self, address: Address, member: &Member) {
        if member.spec(address).is_some_and(|spec| spec.purpose == Purpose::ControlPlane) {
            self.fronts.entry(address).or_default();
        }
        if self.fronts.contains_key(&address) {
            self.due = Some(Time::ZERO);
        }
    }

    /// Whether this node's BGP sessions belong to the static pod, or are changing hands.
    pub fn has_sessions(&mut self, now: Time) -> bool {
        if self.pod_speaks.0 <= now {
            self.pod_speaks = (now + LOOK_EVERY, Lock::Speaker.is_held(&self.state_dir, NODE));
        }
        self.pod_speaks.1
            || now < self.handing_back
            || self.fronts.values().any(|front| front.routed && front.announced.is_some() && front.acting.is_none())
    }

    pub async fn review(&mut self, member: &mut Member, host: &mut Host, peers: &[Peer]) -> Balancing {
        let now = host.clock.now();
        let (mut balancing, mut servers, mut pause) = (Balancing::default(), Vec::new(), AT_REST);
        member.set_static_pods(
            self.fronts.keys().copied().filter(|address| Lock::Pod.is_held(&self.state_dir, *address)).collect(),
        );
        self.fronts.retain(|&address, front| {
            front.trial.take_if(|_| !member.ownership.routed.audience(address).is_empty());
            if front.trial.take_if(|end| *end <= now).is_some() {
                tracing::warn!(%address, "no BGP session has come up: correct the BgpPeer, and the agent tries again");
                front.failed_with = peers.into();
                member.hand_back(address);
            }
            if !member.is_permitted(address) && front.acting.take().is_some() {
                front.announced = None;
                if Lock::Pod.is_held(&self.state_dir, address) {
                    host.kernel.disown(address);
                    host.journal.hand_over(address);
                    self.handing_back = if front.routed { now + AT_REST } else { self.handing_back };
                    tracing::info!(%address, "handed the address back to the static pod");
                }
            }
            member.spec(address).is_some_and(|spec| !spec.freed) || member.is_permitted(address)
        });
        for (&address, front) in &mut self.fronts {
            let bgp = member.spec(address).and_then(|spec| spec.settings.bgp.as_ref());
            front.routed = bgp.is_some();
            let needs_trial = front.routed && Lock::Pod.is_held(&self.state_dir, address);
            let has_peer =
                bgp.is_some_and(|bgp| peers.iter().any(|peer| bgp.is_for(&peer.name))) && front.failed_with != peers;
            if !member.is_permitted(address) && needs_trial && !has_peer {
                front.announced = None;
            } else if !member.is_permitted(address) {
                for (lock, file) in [(Lock::Agent, &mut front.announced), (Lock::Acting, &mut front.acting)] {
                    if file.is_none() {
                        *file = host
                            .journal
                            .note("cannot serve the control plane", lock.take(&self.state_dir, address))
                            .flatten();
                    }
                }
                if front.announced.is_some() && front.acting.is_some() {
                    host.refresh(&mut member.ownership).await;
                    member.at(host.clock.now()).set_network(host.kernel.network.clone());
                    host.offer(address, &mut member.ownership);
                    member.permit(address);
                    front.trial = needs_trial.then_some(now + TRIAL);
                } else {
                    front.acting = None;
                    pause = LOOK_EVERY / 4;
                }
            }
            let Some(api) = member.spec(address).filter(|spec| !spec.freed).and_then(|spec| spec.settings.api.clone())
            else {
                continue;
            };
            let holding = matches!(member.ownership.standing(address), Standing::Holding { .. });
            let routed = front.routed;
            let local = local_server(address, api.server_port);
            servers.extend([local].iter().chain(api.backends.iter().filter(|_| holding)));
            let healthy = front.balance(address, &api, holding, &self.checks, host, &mut balancing);
            member.set_backends(address, front.reported.clone());
            // With load balancing, a holder serves the API for as long as any server does.
            let unchecked = holding && api.backends.iter().any(|server| self.checks.health(*server).is_none());
            match self.checks.is_fit(local, holding || routed) {
                Some(fit) if fit || routed => member.ownership.set_fit(address, fit),
                Some(_) if healthy || !unchecked => member.ownership.set_fit(address, healthy),
                _ => {}
            }
        }
        if self.informed.is_none() {
            self.informed = Lock::Informed.take(&self.state_dir, NODE).ok().flatten();
        }
        self.checks.keep(&servers);
        self.due = (!self.fronts.is_empty()).then(|| host.clock.now() + pause);
        balancing
    }

    pub fn metric(&self) -> Metric {
        let samples = self.fronts.iter().flat_map(|(address, front)| {
            let sample = |backend: &Backend| {
                (
                    vec![("address", address.to_string()), ("backend", backend.address.clone())],
                    f64::from(backend.healthy),
                )
            };
            front.reported.iter().map(sample).collect::<Vec<_>>()
        });
        Metric::gauge(
            "holdfast_backend_healthy",
            "Whether an API server is ready, as the control-plane address's holder sees it.",
            samples,
        )
    }
}

impl Front {
    /// Always all known servers, filtered by health now. Returns whether any is healthy.
    fn balance(
        &mut self,
        address: Address,
        api: &Api,
        holding: bool,
        checks: &Checks,
        host: &Host,
        out: &mut Balancing,
    ) -> bool {
        let front = SocketAddr::new(address.0, api.port);
        let known = || api.backends.iter().copied().filter(|_| holding);
        let healthy: Vec<_> = known().filter(|server| checks.health(*server) == Some(Ok(()))).collect();
        if !healthy.is_empty() {
            let failed = |server: &&SocketAddr| {
                !api.backends.contains(server) || matches!(checks.health(**server), Some(Err(_)))
            };
            out.dropped.extend(self.serving.iter().filter(failed).map(|server| (front, *server)));
            // One that has not been checked yet keeps its place.
            let kept = |server: &SocketAddr| self.serving.contains(server) && checks.health(*server).is_none();
            self.serving = known().filter(|server| healthy.contains(server) || kept(server)).collect();
        } else if !holding || !self.serving.iter().any(|server| api.backends.contains(server)) {
            // A standby claims only while its own server is ready, so that is the one to start with.
            self.serving = api
                .backends
                .iter()
                .copied()
                .filter(|server| host.kernel.network.foreign.contains(&server.ip()))
                .collect();
        }
        let report = |server: SocketAddr| {
            let health = checks.health(server).unwrap_or(Err("not checked yet".into()));
            Backend { address: server.to_string(), healthy: health.is_ok(), message: health.err().unwrap_or_default() }
        };
        self.reported = known().map(report).collect();
        if !self.serving.is_empty() {
            out.balancers.push(Balancer { front, backends: self.serving.clone() });
        }
        !healthy.is_empty()
    }
}
