//! The steps of a drill: a survey of the link, and then a move and a failure for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Context;
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_crds::condition::READY;
use holdfast_crds::drill::DrillReport;
use holdfast_crds::{Link, Mac, Reason, VipAssignment, VipAssignmentSpec, VipNode};
use holdfast_operator::schedule::Unschedulable;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::client::Client;
use super::diagnosis::{self, Cause, Darkness, Surveys};
use super::outcome::{NodeRow, Outcome, Support};
use crate::access::Access;
use crate::links;
use crate::snapshot::Snapshot;

const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
const BETWEEN_READS: Duration = Duration::from_millis(200);
/// The longest wait for the nodes' reports, and for an answer beyond the pool's `timeout`.
const PATIENCE: Duration = Duration::from_secs(5);
/// The standbys have begun to watch a new holder by then.
const SETTLING: Duration = Duration::from_millis(800);
/// An outage may be this much longer than the pool's `timeout`.
const SLACK: Duration = Duration::from_secs(1);
/// After this many nodes in a row have not answered, the fault is the network's.
const MOST_DARK: usize = 2;

pub struct Rounds<'a> {
    access: &'a Access,
    id: &'a str,
    spec: VipAssignmentSpec,
    client: Client,
    /// The nodes that take part.
    nodes: Vec<String>,
    /// A request that comes from one of these MACs has been forwarded by a former holder.
    detours: BTreeSet<Mac>,
    outcome: Outcome,
}

pub async fn run(access: &Access, id: &str, spec: VipAssignmentSpec) -> anyhow::Result<Outcome> {
    let mut outcome = Outcome {
        pool: spec.pool.clone(),
        address: spec.address,
        nodes: Vec::new(),
        findings: Vec::new(),
        draining: None,
        spread: None,
        notes: Vec::new(),
    };
    eprintln!("borrowed {} of pool {}", spec.address, spec.pool);
    let client = match Client::start(spec.address, id) {
        Ok(client) => client,
        Err(error) => {
            outcome.notes.push(format!(
                "Nothing was tested, because this machine cannot send there ({error})."
            ));
            return Ok(outcome);
        }
    };
    let mut rounds =
        Rounds { access, id, spec, client, nodes: Vec::new(), detours: BTreeSet::new(), outcome };
    rounds.choose_nodes().await?;
    let usable = rounds.survey().await?;
    if !usable.is_empty() && rounds.await_first_holder().await? {
        rounds.tour(usable).await?;
    }
    rounds.conclude().await?;
    Ok(rounds.outcome)
}

impl Rounds<'_> {
    fn is_layer2(&self) -> bool {
        self.spec.settings.announce().is_layer2()
    }

    async fn assignment(&self) -> anyhow::Result<VipAssignment> {
        let found =
            self.access.call(Kind::Assignment.named(self.spec.address.name()).get()).await?;
        Ok(serde_json::from_value(found.context("the drill's address has been taken back")?)?)
    }

    async fn request(&self, successor: Option<&str>, drill: Value) -> anyhow::Result<Instant> {
        let mut spec = json!({"settings": {"drill": drill}});
        if let Some(node) = successor {
            spec["successor"] = node.into();
        }
        let asked = Instant::now();
        self.access
            .call(Kind::Assignment.named(self.spec.address.name()).patch(json!({"spec": spec})))
            .await?;
        Ok(asked)
    }

    /// The VipNodes of the nodes that take part.
    async fn reports(&self) -> anyhow::Result<Vec<VipNode>> {
        let mut all: Vec<VipNode> = self.access.ours(Kind::Report).await?;
        all.retain(|report| self.nodes.iter().any(|node| node == report.name()));
        Ok(all)
    }

    fn part<'a>(&self, report: &'a VipNode) -> Option<&'a DrillReport> {
        report.spec.drill.as_ref().filter(|drill| drill.id == self.id)
    }

    fn surveys<'a>(&self, reports: &'a [VipNode]) -> Surveys<'a> {
        reports
            .iter()
            .filter_map(|report| Some((report.name(), self.part(report)?.survey.as_ref()?)))
            .collect()
    }

    /// A node that is known to be cut off takes part, so that its survey shows how.
    async fn choose_nodes(&mut self) -> anyhow::Result<()> {
        let scheduling = Snapshot::take(self.access).await?.scheduling(self.access).await?;
        for (node, objection) in scheduling.objections(&self.spec) {
            match objection {
                None | Some(Unschedulable::LinkSilent) => self.nodes.push(node.into()),
                Some(Unschedulable::NotSelected) => {}
                Some(objection)
                    if objection.is_doubt() || objection == Unschedulable::NoPeering =>
                {
                    self.outcome.add(
                        Cause::NodeUnfit.because(format!(
                            "{node} cannot have the address: {}",
                            objection.text()
                        )),
                    );
                }
                Some(objection) => {
                    self.outcome.notes.push(format!("{node} was left out: {}.", objection.text()))
                }
            }
        }
        if self.nodes.is_empty() {
            self.outcome.add(
                Cause::NodeUnfit
                    .because("no node is eligible: see the pool's nodeSelector and interface"),
            );
        }
        self.request(None, json!({"nodes": self.nodes})).await.map(drop)
    }

    /// Returns the nodes to which the address can be moved.
    async fn survey(&mut self) -> anyhow::Result<Vec<String>> {
        eprintln!("asking {} nodes who answers them", self.nodes.len());
        let start = Instant::now();
        let is_done = |report: &VipNode| {
            self.part(report).is_some_and(|part| part.survey.is_some() || !self.is_layer2())
        };
        let reports = loop {
            sleep(BETWEEN_READS).await;
            let reports = self.reports().await?;
            if reports.iter().all(is_done) || start.elapsed() > 2 * PATIENCE {
                break reports;
            }
        };
        let (done, silent): (Vec<_>, Vec<_>) = reports.iter().partition(|report| is_done(report));
        for node in silent.into_iter().map(VipNode::name) {
            self.outcome.add(Cause::NodeUnfit.because(format!(
                "the agent on {node} takes no part: upgrade it to this plugin's release"
            )));
        }
        let surveys = self.surveys(&reports);
        for finding in diagnosis::of_link(&surveys) {
            self.outcome.add(finding);
        }
        for (_, message) in links::smaller_mtus(&self.spec, &reports) {
            self.outcome.add(Cause::SmallerMtu.because(message));
        }
        self.locate_client(&reports);
        let isolated = diagnosis::isolated(&surveys);
        Ok(done
            .into_iter()
            .map(VipNode::name)
            .filter(|node| !isolated.contains(node))
            .map(String::from)
            .collect())
    }

    fn locate_client(&mut self, reports: &[VipNode]) {
        let Some(ip) = self.client.local_ip().filter(|_| self.is_layer2()) else { return };
        let mut is_on_link = false;
        for report in reports {
            let Some(link) = Link::serving(
                &report.spec.links,
                self.spec.address,
                self.spec.settings.interface.as_deref(),
            ) else {
                continue;
            };
            is_on_link |= link.subnets.iter().any(|subnet| subnet.contains(&ip));
            if link.addresses.iter().all(|own| own.addr() != ip) {
                self.detours.extend(link.macs());
            }
        }
        if is_on_link {
            self.outcome.notes.push("This machine is on the nodes' own link, so the router was not tested. Run the drill from behind it too.".into());
        }
    }

    /// Returns whether the drill can go on, which it cannot if another host has the address.
    async fn await_first_holder(&mut self) -> anyhow::Result<bool> {
        let start = Instant::now();
        loop {
            let assignment = self.assignment().await?;
            if self.notes_duplicate(&assignment) {
                return Ok(false);
            }
            if assignment.is_announced() || start.elapsed() > PATIENCE {
                self.client.ask();
                return Ok(true);
            }
            sleep(BETWEEN_READS).await;
        }
    }

    fn notes_duplicate(&mut self, assignment: &VipAssignment) -> bool {
        let ready = assignment
            .condition(READY)
            .filter(|ready| ready.is(Reason::AddressInUse) || ready.is(Reason::DuplicateAddress));
        ready
            .inspect(|ready| self.outcome.add(Cause::DuplicateAddress.because(&ready.message)))
            .is_some()
    }

    /// Waits for an answer from a node that `is_awaited`. Returns that node and the outage before it.
    async fn await_answer(
        &self,
        since: Instant,
        patience: Duration,
        is_awaited: impl Fn(&str) -> bool,
    ) -> Option<(String, Option<Duration>)> {
        loop {
            let is_late = since.elapsed() > patience;
            let mut answers = self.client.answers();
            // The first holder has no predecessor, so a node that forwards to it is this machine's router.
            let router = answers.first().map(|answer| answer.datagram.via);
            answers.retain(|answer| {
                Some(answer.datagram.via) == router || !self.detours.contains(&answer.datagram.via)
            });
            for (place, answer) in
                answers.iter().enumerate().filter(|(_, answer)| answer.at > since)
            {
                if let Some(node) =
                    self.nodes.iter().find(|node| answer.datagram.is_from(node) && is_awaited(node))
                {
                    let before = answers[..place]
                        .last()
                        .filter(|last| !last.datagram.is_from(node) && last.at + SLACK > since);
                    return Some((node.clone(), before.map(|last| answer.at - last.at)));
                }
            }
            if is_late {
                return None;
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }

    async fn tour(&mut self, mut nodes: Vec<String>) -> anyhow::Result<()> {
        let first = self.assignment().await?.spec.holder;
        nodes.sort_by_key(|node| Some(node) != first.as_ref());
        let mut dark = 0;
        for place in 0..nodes.len() {
            if dark == MOST_DARK {
                self.outcome.notes.push(format!(
                    "The drill stopped early, and did not try {}.",
                    nodes[place..].join(", ")
                ));
                break;
            }
            // A node that has just taken over comes later, so that a move to it is measured too.
            let heir = self.outcome.nodes.last().and_then(|row| row.taken_over_by.as_ref());
            if heir == Some(&nodes[place]) {
                nodes[place..].rotate_left(1);
            }
            let node = &nodes[place];
            eprintln!("[{}/{}] moving the address to {node}", place + 1, nodes.len());
            let mut row = NodeRow { node: node.clone(), ..NodeRow::default() };
            self.visit(&mut row, nodes.len() > 1).await?;
            dark = if row.served { 0 } else { dark + 1 };
            self.outcome.nodes.push(row);
        }
        if let [first, .., last] = &nodes[..]
            && self.is_layer2()
            && self.outcome.findings.is_empty()
        {
            self.try_gratuitous_only(first, last).await?;
        }
        if nodes.len() == 1 {
            self.outcome.notes.push("Only one node took part, so failover was not tested.".into());
        }
        self.outcome.nodes.sort_by(|one, other| one.node.cmp(&other.node));
        Ok(())
    }

    /// Returns nothing if the node does not answer afterwards.
    async fn move_to(
        &self,
        node: &str,
        gratuitous_only: bool,
        patience: Duration,
    ) -> anyhow::Result<Option<Option<Duration>>> {
        let successor = (!self.assignment().await?.spec.is_holder(node)).then_some(node);
        let asked = self
            .request(
                successor,
                json!({"silenced": null, "gratuitousOnly": gratuitous_only.then_some(true)}),
            )
            .await?;
        Ok(self
            .await_answer(asked, patience, |other| other == node)
            .await
            .map(|(_, outage)| outage))
    }

    async fn visit(&mut self, row: &mut NodeRow, has_standby: bool) -> anyhow::Result<()> {
        let node = row.node.as_str();
        let start = Instant::now();
        let Some(outage) = self.move_to(node, false, PATIENCE).await? else {
            return self.explain_darkness(Some(node), start).await;
        };
        row.served = true;
        row.move_millis = outage.map(|outage| outage.as_millis());
        // A sender that is told of a smaller MTU gets through on its next try.
        for _ in 0..4 {
            self.client.try_sizes();
            sleep(SETTLING / 4).await;
        }
        row.largest_packet = self
            .client
            .answers()
            .iter()
            .filter(|answer| answer.datagram.is_from(node))
            .map(|answer| answer.size)
            .max();
        // A routing daemon has no route of a standby to fall back on.
        if !has_standby || self.spec.settings.announce().table().is_some() {
            return Ok(());
        }
        eprintln!("      making {node} fail");
        let timeout = self.spec.settings.failover.timeout.0;
        let asked = self.request(None, json!({"silenced": node})).await?;
        let Some((heir, outage)) =
            self.await_answer(asked, timeout + PATIENCE, |other| other != node).await
        else {
            return self.explain_darkness(None, asked).await;
        };
        if let Some(outage) = outage.filter(|outage| *outage > timeout + SLACK) {
            self.outcome.add(Cause::SlowFailover.because(format!(
                "{heir} answered only {outage:.1?} after {node} had failed, and the pool's timeout is {timeout:?}: look for storm control or a limit on ARP on the switch, and for a CPU limit on the agent"
            )));
        }
        row.failure_millis = outage.map(|outage| outage.as_millis());
        // A move that is asked for before the takeover has been confirmed would be dropped.
        while self.is_layer2()
            && asked.elapsed() < timeout + 2 * PATIENCE
            && self.assignment().await?.spec.is_holder(node)
        {
            sleep(BETWEEN_LOOKS).await;
        }
        row.taken_over_by = Some(heir);
        Ok(())
    }

    /// Holdfast also tells routers directly, which would hide this fault. Other hosts it does not.
    async fn try_gratuitous_only(&mut self, first: &str, last: &str) -> anyhow::Result<()> {
        eprintln!("moving the address with gratuitous announcements alone");
        sleep(SETTLING).await;
        let node = if self.assignment().await?.spec.is_holder(first) { last } else { first };
        if self.move_to(node, true, PATIENCE / 2).await?.is_none()
            && self.assignment().await?.agreed_holder() == Some(node)
        {
            self.outcome.add(Cause::AnnouncementsIgnored.because(
                "the router, or this machine if it is on the link, ignores gratuitous ARP or NDP. Failover works through a router that the nodes use, because Holdfast also tells it directly, but any other such host keeps the old MAC: let it accept them",
            ));
        }
        Ok(())
    }

    /// `planned` is the node that was to get the address. After a failure any standby may.
    async fn explain_darkness(
        &mut self,
        planned: Option<&str>,
        since: Instant,
    ) -> anyhow::Result<()> {
        let assignment = self.assignment().await?;
        if self.notes_duplicate(&assignment) {
            return Ok(());
        }
        let silenced =
            assignment.spec.settings.drill.as_ref().and_then(|drill| drill.silenced.as_ref());
        let mut holders = assignment.spec.planned().filter(|node| Some(*node) != silenced);
        let holder = if self.is_layer2() {
            assignment.reported_holder()
        } else {
            holders.next().map(String::as_str)
        };
        let reports = self.reports().await?;
        let found = reports.iter().find(|report| {
            Some(report.name()) == holder && planned.is_none_or(|node| node == report.name())
        });
        let Some((node, report)) = found
            .and_then(|report| Some((report.name(), self.part(report)?)))
            .filter(|(node, _)| silenced.is_none_or(|other| other != node))
        else {
            let said = assignment.condition(READY).map_or("", |ready| &ready.message);
            self.outcome.add(match planned {
                Some(node) => Cause::NodeUnfit.because(format!("{node} did not take the address, whose state is \"{said}\": see its agent's log")),
                None => Cause::NoTakeover.because(format!("no standby took the address over, whose state is \"{said}\": see their agents' logs")),
            });
            return Ok(());
        };
        let answers = self.client.answers();
        let darkness = Darkness {
            address: self.spec.address,
            node,
            report,
            has_worked: answers.iter().any(|answer| !answer.datagram.is_from(node)),
            is_detoured: answers
                .iter()
                .any(|answer| answer.at > since && answer.datagram.is_from(node)),
            is_routed: !self.is_layer2(),
        };
        let finding = darkness.explain();
        let is_gateway_silent =
            self.outcome.findings.iter().any(|found| found.reason == Cause::GatewaySilent);
        if !(finding.reason == Cause::PathBlocked && is_gateway_silent) {
            self.outcome.add(finding);
        }
        Ok(())
    }

    async fn conclude(&mut self) -> anyhow::Result<()> {
        let sizes: BTreeMap<_, _> = self
            .outcome
            .nodes
            .iter()
            .filter_map(|row| Some((row.node.clone(), row.largest_packet?)))
            .collect();
        let largest = sizes.values().copied().max().unwrap_or_default();
        let is_known = self.outcome.findings.iter().any(|found| found.reason == Cause::SmallerMtu);
        for (node, size) in sizes.iter().filter(|(_, size)| **size < largest && !is_known) {
            self.outcome.add(Cause::SmallerMtu.because(format!(
                "{node} answers no packet of more than about {size} bytes, and other nodes do: give its switch port the same MTU as theirs"
            )));
        }
        if !self.is_layer2() {
            self.outcome.notes.push("A node that fails in a drill withdraws its route. After a real failure the router first waits for BFD or for its hold timer.".into());
            return Ok(());
        }
        let reports = self.reports().await?;
        let surveys = self.surveys(&reports);
        let blocked = diagnosis::cannot_pass(&surveys);
        let of_node = |cause: &dyn Fn(&VipNode) -> Option<&str>| {
            reports
                .iter()
                .find_map(|report| Some(format!("on {}, {}", report.name(), cause(report)?)))
        };
        let family = self.spec.address.family();
        let passing = (!blocked.is_empty())
            .then(|| format!("the network drops the packets that {} must pass on with a client's source address", blocked.join(", ")))
            .or_else(|| of_node(&|report| report.spec.cannot_pass(family)))
            .or_else(|| of_node(&|report| report.spec.cilium_mode?.load_balancer.then_some("Cilium's load balancer takes the packets first")));
        let ipvs = of_node(&|report| report.spec.ipvs.then_some("kube-proxy is in IPVS mode"));
        if passing.is_some() || surveys.values().any(|survey| !survey.passed_from.is_empty()) {
            self.outcome.draining =
                Support::unless(passing.clone()).filter(|support| !support.works || ipvs.is_none());
            self.outcome.spread = Support::unless(passing.or(ipvs));
        }
        if self.outcome.draining.is_none() {
            self.outcome.notes.push("Whether draining can work here was not tested.".into());
        }
        Ok(())
    }
}
