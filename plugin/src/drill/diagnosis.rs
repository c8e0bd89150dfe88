//! Names what is wrong with a network, from what the nodes and the plugin have seen in a drill.

use std::collections::BTreeMap;

use holdfast_crds::Address;
use holdfast_crds::drill::{Answers, DrillReport, PORT, Question, Survey};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Cause {
    AnnouncementsIgnored,
    ArpInspection,
    DuplicateAddress,
    EchoBlocked,
    GatewaySilent,
    NoTakeover,
    NodeFirewall,
    NodeUnfit,
    NoticesDropped,
    PathBlocked,
    RepliesLost,
    ReversePathFilter,
    SlowFailover,
    SmallerMtu,
    SourceGuard,
    WrongVlan,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Finding {
    pub reason: Cause,
    /// The cause and the cure.
    pub message: String,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Finding {
        Finding { reason: self, message: message.into() }
    }
}

pub type Surveys<'a> = BTreeMap<&'a str, &'a Survey>;

fn lacks(host: &Answers, question: Question) -> bool {
    // Where nodes have no addresses on the link, a notice is the only question.
    (!host.answered.is_empty() || host.unanswered.len() == 1) && host.unanswered.contains(&question)
}

/// The nodes that nothing answers, although there are other nodes.
pub fn isolated<'a>(surveys: &Surveys<'a>) -> Vec<&'a str> {
    let is_isolated = |survey: &Survey| {
        !survey.nodes.is_empty()
            && survey.hosts().all(|host| host.answered.is_empty())
            && survey.hosts().any(|host| host.unanswered.len() > 1 || survey.routers.contains(host))
    };
    surveys.iter().filter(|(_, survey)| is_isolated(survey)).map(|(node, _)| *node).collect()
}

/// The nodes that the given question does not reach, or whose answers do not come back.
fn deaf(surveys: &Surveys, question: Question) -> Option<String> {
    let hosts =
        surveys.values().flat_map(|survey| &survey.nodes).filter(|host| lacks(host, question));
    let nodes = std::collections::BTreeSet::from_iter(hosts.map(|host| host.host.as_str()));
    (!nodes.is_empty()).then(|| Vec::from_iter(nodes).join(", "))
}

/// What the nodes' surveys of their link show by themselves.
pub fn of_link(surveys: &Surveys) -> Vec<Finding> {
    let isolated = isolated(surveys);
    let mut findings: Vec<_> = isolated.iter().map(|node| Cause::WrongVlan.because(format!(
        "no router and no other node answers {node} on its link: its switch port is probably in the wrong VLAN, so compare it with another node's"
    ))).collect();
    let mut routers = BTreeMap::<_, (Vec<_>, usize)>::new();
    for (node, survey) in surveys.iter().filter(|(node, _)| !isolated.contains(node)) {
        for router in &survey.routers {
            let (unanswered, users) = routers.entry(&router.host).or_default();
            unanswered.extend(router.answered.is_empty().then_some(*node));
            *users += 1;
        }
    }
    for (router, (nodes, users)) in routers.into_iter().filter(|(_, (nodes, _))| !nodes.is_empty())
    {
        findings.push(Cause::GatewaySilent.because(if nodes.len() == users {
            format!("the gateway {router} answers no node: bring it back, or correct the nodes' routes and the pool's gateways")
        } else {
            format!("the gateway {router} does not answer {}: check the VLAN on the trunks between them", nodes.join(", "))
        }));
    }
    findings.extend(deaf(surveys, Question::Echo).map(|nodes| Cause::EchoBlocked.because(format!(
        "ICMP echo is blocked to or from {nodes}, so a dead node is noticed late and its pods are not avoided: allow echo between all nodes, in their firewalls and on the switch"
    ))));
    findings.extend(deaf(surveys, Question::Notice).map(|nodes| Cause::NoticesDropped.because(format!(
        "frames of EtherType 0x88B5 are dropped to or from {nodes}, so moves take longer: let the switch or the hypervisor pass them"
    ))));
    findings
}

/// The nodes whose packets no other node gets when they have a foreign source.
pub fn cannot_pass<'a>(surveys: &Surveys<'a>) -> Vec<&'a str> {
    let is_blocked = |node: &str, survey: &Survey| {
        let reached = survey.nodes.iter().filter(|host| {
            !host.answered.is_empty()
                && host
                    .answered
                    .iter()
                    .chain(&host.unanswered)
                    .any(|asked| *asked == Question::Echo)
        });
        let mut others = reached.filter_map(|host| surveys.get(host.host.as_str())).peekable();
        others.peek().is_some()
            && others.all(|other| other.passed_from.iter().all(|from| from != node))
    };
    surveys
        .iter()
        .filter(|(node, survey)| is_blocked(node, survey))
        .map(|(node, _)| *node)
        .collect()
}

/// A node has the address, and the plugin gets no answer from it.
pub struct Darkness<'a> {
    pub address: Address,
    pub node: &'a str,
    pub report: &'a DrillReport,
    /// Another node has answered before.
    pub has_worked: bool,
    /// The plugin's packets reach the node only through a former holder.
    pub is_detoured: bool,
    pub is_routed: bool,
}

impl Darkness<'_> {
    pub fn explain(&self) -> Finding {
        let Self { address, node, report, .. } = *self;
        let fails = |question| {
            report.survey.iter().flat_map(Survey::hosts).any(|host| lacks(host, question))
        };
        let answers_echo = report
            .survey
            .iter()
            .flat_map(Survey::hosts)
            .any(|host| host.answered.contains(&Question::Echo));
        if let Some(error) = &report.error {
            Cause::NodeUnfit.because(format!(
                "the agent on {node} cannot listen at UDP port {PORT} ({error}): free that port"
            ))
        } else if fails(Question::ArpFromAddress) {
            Cause::ArpInspection.because(format!(
                "ARP or NDP from {address} does not leave {node}, so the switch probably inspects it: allow the pool's addresses with the nodes' MACs in an ARP ACL, or trust their ports"
            ))
        } else if fails(Question::EchoFromAddress) && answers_echo {
            Cause::SourceGuard.because(format!(
                "packets from {address} do not leave {node}, although those from its own address do: switch IP source guard or the hypervisor's IP filter off for its port"
            ))
        } else if self.is_detoured || (!report.arrived && self.has_worked && !self.is_routed) {
            Cause::AnnouncementsIgnored.because(format!(
                "after a move to {node}, packets for {address} still go to the old holder, so the router ignores gratuitous ARP or NDP and Holdfast's requests too: let it accept them, and look for a static entry"
            ))
        } else if !report.arrived {
            let cure = if self.is_routed {
                "check that the router accepts the route, and"
            } else {
                "check this machine's route to it, and"
            };
            Cause::PathBlocked.because(format!(
                "this machine's packets for {address} do not reach {node}: {cure} that no firewall on the way drops UDP port {PORT}"
            ))
        } else if report.delivered {
            Cause::RepliesLost.because(format!(
                "{node} answers from {address}, and the answers do not come back: if they leave by another link or router, name the right one in the pool's gateways"
            ))
        } else if report.strict_paths {
            Cause::ReversePathFilter.because(format!(
                "{node} drops the packets for {address}, and has a strict reverse-path filter: set rp_filter to 2 on its link, or for IPv6 set firewalld's IPv6_rpfilter to loose"
            ))
        } else {
            Cause::NodeFirewall.because(format!(
                "the firewall of {node} drops the packets for {address}: allow UDP port {PORT} for the drill, and check that it allows your Services"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use Question::*;

    use super::*;

    fn host(name: &str, answered: &[Question], unanswered: &[Question]) -> Answers {
        Answers { host: name.into(), answered: answered.into(), unanswered: unanswered.into() }
    }

    #[test]
    fn a_survey_names_the_fault_of_a_link() {
        let (sound, dead): (&[_], &[_]) = (&[Echo, Notice], &[]);
        for (of_node, lacking, of_router, causes) in [
            (sound, dead, &[Arp][..], &[][..]),
            (&[Notice], &[Echo], &[Arp], &[Cause::EchoBlocked]),
            (&[Echo], &[Notice], &[Arp], &[Cause::NoticesDropped]),
            (sound, dead, dead, &[Cause::GatewaySilent]),
            (dead, sound, dead, &[Cause::WrongVlan]),
        ] {
            let survey = Survey {
                nodes: vec![host("n2", of_node, lacking)],
                routers: vec![host("r", of_router, &[Echo])],
                ..Survey::default()
            };
            let found = of_link(&[("n1", &survey)].into());
            assert_eq!(Vec::from_iter(found.iter().map(|finding| finding.reason)), causes);
        }
    }

    #[test]
    fn a_holder_that_does_not_answer_is_explained_by_how_far_packets_get() {
        for (lacking, [arrived, delivered, strict_paths, has_worked], cause) in [
            (&[ArpFromAddress][..], [false, false, false, true], Cause::ArpInspection),
            (&[EchoFromAddress], [true, true, false, false], Cause::SourceGuard),
            (&[], [false, false, true, true], Cause::AnnouncementsIgnored),
            (&[], [false, false, true, false], Cause::PathBlocked),
            (&[], [true, true, true, true], Cause::RepliesLost),
            (&[], [true, false, true, true], Cause::ReversePathFilter),
            (&[], [true, false, false, true], Cause::NodeFirewall),
        ] {
            let survey =
                Some(Survey { nodes: vec![host("n2", &[Echo], lacking)], ..Survey::default() });
            let report =
                &DrillReport { survey, arrived, delivered, strict_paths, ..DrillReport::default() };
            let address = "192.0.2.95".parse().unwrap();
            let darkness = Darkness {
                address,
                node: "n1",
                report,
                has_worked,
                is_detoured: false,
                is_routed: false,
            };
            assert_eq!(darkness.explain().reason, cause);
        }
    }
}
