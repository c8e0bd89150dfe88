//! The DaemonSet's agent: one loop that joins [`Member`] to the API and to this machine.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use holdfast_cluster::call::{Kind, Reply};
use holdfast_cluster::change::Change;
use holdfast_cluster::client::Cluster;
use holdfast_cluster::monitor::{self, Metric};
use holdfast_cluster::program::stop_signal;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use holdfast_crds::{Address, BgpPeer, VipAssignment, VipNode, names};
use tokio::task::JoinHandle;

use crate::bgp::Speaker;
use crate::bgp::peers::Sources;
use crate::control_plane::ControlPlane;
use crate::control_plane::handover::{LOOK_EVERY, Lock};
use crate::control_plane::readiness::Access;
use crate::firewall::{AGENT_TABLE, conntrack};
use crate::host::Host;
use crate::member::{Member, Output, Ticket};
use crate::ownership::Action;
use crate::policy::Policy;
use crate::state::{self, State};

/// The whole plan is written each time, so changes are gathered, and for longer when it is large.
const SAVE_AFTER: Duration = Duration::from_millis(100);
const SAVE_AFTER_PER_ADDRESS: Duration = Duration::from_micros(500);
/// In a large takeover another standby may claim an address whose timer is far down the line.
const TIMERS_PER_READ: usize = 16;
/// Changes that are waiting are taken together.
const INPUTS_PER_TURN: usize = 64;

#[expect(clippy::large_enum_variant, reason = "nearly all inputs are of the largest")]
enum Input {
    Assignments(Change<VipAssignment>),
    Reports(Change<VipNode>),
    Node(Change<Plain>),
    Peers(Change<BgpPeer>),
    Servers(Vec<SocketAddr>),
}

/// Only a watch that has news is polled.
fn watches(cluster: &Cluster, node: &str) -> BoxStream<'static, Input> {
    stream::select_all([
        cluster.watch(Kind::Assignment, Scope::labels(names::plan_label(node))).map(Input::Assignments).boxed(),
        cluster.watch(Kind::Report, Scope::default()).map(Input::Reports).boxed(),
        cluster.watch(Kind::Node, Scope::name(node)).map(Input::Node).boxed(),
        cluster.watch(Kind::Peer, Scope::default()).map(Input::Peers).boxed(),
        cluster.watch_servers().map(Input::Servers).boxed(),
    ])
    .boxed()
}

struct Daemon {
    node: String,
    state_dir: PathBuf,
    cluster: Cluster,
    host: Host,
    member: Member,
    policy: Policy,
    control_plane: ControlPlane,
    speaker: Speaker,
    sources: Sources,
    servers: Vec<SocketAddr>,
    calls: FuturesUnordered<BoxFuture<'static, (Ticket, Reply)>>,
    /// Until it has plans, from the API or the disk, the agent leaves the rules of its predecessor alone.
    informed: bool,
    save: Option<Time>,
    saving: Option<JoinHandle<anyhow::Result<()>>>,
}

pub async fn run(
    node: String,
    state_dir: PathBuf,
    listen: SocketAddr,
    cilium_health: SocketAddr,
) -> anyhow::Result<()> {
    state::create_dir(&state_dir)?;
    let (cluster, host, stop) = (Cluster::new("holdfast-agent").await?, Host::open(AGENT_TABLE).await?, stop_signal()?);
    let access = Access {
        config: cluster.config.clone(),
        when_refused: "the agent's ServiceAccount may not get /readyz: apply Holdfast's RBAC again",
    };
    let (mut inputs, mut questions) = (watches(&cluster, &node).ready_chunks(INPUTS_PER_TURN), monitor::serve(listen));
    let mut secrets = cluster.watch(Kind::Secret, Scope::default().within(names::NAMESPACE));
    let mut cilium = crate::cilium::health(cilium_health)?;
    let mut agent = Daemon {
        member: Member::new(&node, host.clock.calendar, Safeguards::ALL, fastrand::u64(..)),
        control_plane: ControlPlane::new(state_dir.clone(), access),
        speaker: Speaker::new(host.clock),
        sources: Sources::default(),
        node,
        state_dir,
        cluster,
        host,
        policy: Policy::default(),
        servers: Vec::new(),
        calls: FuturesUnordered::new(),
        informed: false,
        save: None,
        saving: None,
    };
    agent.resume();
    tokio::pin!(stop);
    loop {
        agent.work().await?;
        let save = agent.save.filter(|_| agent.may_save());
        // Nothing signals that a static pod has taken the sessions, or given them up.
        let look = (!agent.speaker.peers().is_empty()).then(|| agent.host.clock.now() + 2 * LOOK_EVERY);
        let deadline =
            [save, agent.control_plane.due, look].into_iter().flatten().fold(agent.member.deadline(), Time::min);
        let has_cilium = agent.host.kernel.network.has_cilium;
        let (clock, member) = (agent.host.clock, &mut agent.member);
        tokio::select! {
            () = &mut stop => return agent.stop().await,
            result = agent.host.wait(deadline) => result?,
            () = agent.control_plane.checks.changed() => agent.control_plane.due = Some(Time::ZERO),
            Some((ticket, reply)) = agent.calls.next() => member.at(clock.now()).answered(ticket, reply),
            Some(inputs) = inputs.next() => inputs.into_iter().for_each(|input| agent.observe(input)),
            Some(change) = secrets.next(), if agent.sources.needs_secrets() => agent.sources.observe_secrets(change),
            () = agent.speaker.changed() => {}
            Some(state) = cilium.next(), if has_cilium => member.set_cilium(state),
            Some(saved) = OptionFuture::from(agent.saving.as_mut()) => {
                agent.saving = None;
                agent.host.journal.note("cannot save the plan, so a restart needs the API", saved?);
            }
            Some(question) = questions.recv() => question.answer((!member.is_listed()).then_some("the API"), || agent.metrics()),
        }
    }
}

impl Daemon {
    /// Adopts what the kernel has, by the plan on disk.
    fn resume(&mut self) {
        self.member.at(self.host.clock.now()).set_network(self.host.kernel.network.clone());
        for address in
            self.host.kernel.others.keys().filter(|address| !Lock::Acting.is_held(&self.state_dir, **address))
        {
            self.host.offer(*address, &mut self.member.ownership);
        }
        let state =
            self.host.journal.note("ignoring the saved plan", State::load(&self.state_dir, &self.node)).flatten();
        tracing::info!(
            node = self.node,
            version = env!("CARGO_PKG_VERSION"),
            planned = state.as_ref().map_or(0, |state| state.memory.plans.len()),
            "started"
        );
        if let Some(State { servers, peers, memory, .. }) = state {
            self.cluster.learn(servers.clone());
            (self.servers, self.informed) = (servers, true);
            self.member.recall(memory);
            self.speaker.set_peers(peers);
        }
    }

    fn observe(&mut self, input: Input) {
        let member = self.member.at(self.host.clock.now());
        match input {
            Input::Assignments(change) => member.observe_assignments(change),
            Input::Reports(change) => member.observe_reports(change),
            Input::Node(change) => member.observe_node(change),
            Input::Peers(change) => self.sources.observe_peers(change),
            Input::Servers(servers) if !servers.is_empty() && servers != self.servers => {
                self.servers = servers;
                self.save_soon();
            }
            Input::Servers(_) => {}
        }
    }

    /// Stopping releases nothing. The addresses get their full lifetime, for the next agent to start in.
    async fn stop(mut self) -> anyhow::Result<()> {
        self.member.ownership.at(self.host.clock.now()).renew_all();
        self.flush().await;
        let state = self.save.filter(|_| self.informed).map(|_| self.state());
        self.speaker.stop().await;
        OptionFuture::from(self.saving.take()).await;
        state.map_or(Ok(()), |state| state.save(&self.state_dir))
    }

    fn state(&self) -> State {
        State::new(&self.node, self.servers.clone(), self.speaker.peers().into(), self.member.memory())
    }

    fn may_save(&self) -> bool {
        self.informed && self.saving.is_none()
    }

    fn save_soon(&mut self) {
        self.save.get_or_insert_with(|| {
            self.host.clock.now() + SAVE_AFTER + SAVE_AFTER_PER_ADDRESS * self.member.specs().count() as u32
        });
    }

    fn replan(&mut self, address: Address) {
        self.policy.plan(address, self.member.spec(address), &self.node, &mut self.host);
        self.control_plane.notice(address, &self.member);
    }

    async fn work(&mut self) -> anyhow::Result<()> {
        let clock = self.host.clock;
        self.informed |= self.member.is_listed();
        self.host.firewall.paused = !self.informed;
        self.flush().await;
        if self.control_plane.due.is_some_and(|due| due <= clock.now()) {
            self.review_control_plane().await;
        }
        if self.host.maintain(&mut self.member.ownership).await {
            self.member.at(clock.now()).set_network(self.host.kernel.network.clone());
            self.policy.doubt_routes();
            for spec in self.member.specs() {
                self.policy.plan(spec.address, Some(spec), &self.node, &mut self.host);
            }
        }
        loop {
            let heard = self.host.listen(&mut self.member.ownership);
            self.flush().await;
            if !self.member.ownership.is_due(heard) {
                break;
            }
            for _ in 0..TIMERS_PER_READ {
                self.member.ownership.at(clock.now()).tick(heard);
                self.flush().await;
                if !self.member.ownership.is_due(heard) {
                    break;
                }
            }
            // Calls make progress only in the main loop, and one for an egress address must not wait for this one.
            if self.member.is_giving_head_start() {
                break;
            }
        }
        self.speak().await?;
        if self.informed {
            self.policy.route(&mut self.host).await;
        }
        if self.may_save() && self.save.take_if(|due| *due <= clock.now()).is_some() {
            let (state, dir) = (self.state(), self.state_dir.clone());
            self.saving = Some(tokio::task::spawn_blocking(move || state.save(&dir)));
        }
        Ok(())
    }

    /// No session starts before the plans are known: its End-of-RIB would drop the routes of the last agent.
    async fn speak(&mut self) -> anyhow::Result<()> {
        let selected = self.sources.select(self.member.node_labels()).filter(|_| self.member.is_listed());
        if let Some(peers) = selected.filter(|peers| peers != self.speaker.peers()) {
            self.speaker.set_peers(peers);
            self.save_soon();
            self.control_plane.due = Some(Time::ZERO);
        }
        if !self.speaker.peers().is_empty() {
            self.speaker.step_aside(self.control_plane.has_sessions(self.host.clock.now()));
        }
        if let Some(peerings) = self.speaker.work(&mut self.member.ownership, &self.host.kernel.network.links)? {
            self.member.set_peerings(peerings);
            self.flush().await;
        }
        Ok(())
    }

    async fn flush(&mut self) {
        while let Some(output) = self.member.at(self.host.clock.now()).poll() {
            match output {
                Output::Act(action) => {
                    let released = if let Action::Remove(placement) = action { Some(placement.address) } else { None };
                    if let Action::Changed(address) = action {
                        self.control_plane.notice(address, &self.member);
                    }
                    self.host.act(action, &mut self.member.ownership).await;
                    released.into_iter().for_each(|address| self.replan(address));
                }
                Output::Call(ticket, call) => {
                    let cluster = self.cluster.clone();
                    self.calls.push(async move { (ticket, cluster.call(call).await) }.boxed());
                }
                Output::Planned(address) => {
                    self.replan(address);
                    self.save_soon();
                }
                Output::Fellows => self.save_soon(),
            }
        }
    }

    async fn review_control_plane(&mut self) {
        let balancing = self
            .control_plane
            .review(self.member.at(self.host.clock.now()), &mut self.host, self.speaker.peers())
            .await;
        self.policy.balancers = balancing.balancers;
        self.policy.lay_out(&mut self.host);
        if !balancing.dropped.is_empty() && self.host.commit_firewall().is_ok() {
            tokio::task::spawn_blocking(move || {
                for (front, backend) in balancing.dropped {
                    if let Err(error) = conntrack::forget(front, backend) {
                        tracing::warn!(%backend, %error, "cannot clear an API server's tracked connections");
                    }
                }
            });
        }
    }

    fn metrics(&self) -> Vec<Metric> {
        let mut metrics = self.host.journal.metrics();
        metrics.extend([self.control_plane.metric(), Metric::api_errors(&self.cluster)]);
        metrics
    }
}
