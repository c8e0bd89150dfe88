//! Pods come and go, and the pool's egress entry selects those with `app: pay` in the namespaces
//! with `team: shop`.

use std::net::{IpAddr, Ipv4Addr};

use holdfast_cluster::call::{Kind, Target};
use serde_json::json;

use super::api::Feed;
use super::store::Write;
use super::{EGRESS, Event, Fault, Sim, node_name};

/// An agent with no saved plan writes no rules until it has listed its own assignments too.
const FEEDS: [Feed; 7] = [
    Feed::Of(Kind::Assignment),
    Feed::Selecting,
    Feed::Of(Kind::Pod),
    Feed::Of(Kind::Namespace),
    Feed::Networks(Kind::Node),
    Feed::Networks(Kind::CalicoPool),
    Feed::Networks(Kind::CiliumNode),
];

/// Each node has at most one pod of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pod {
    Selected,
    /// This pod is selected only during [`Fault::Relabelled`].
    OtherApp,
    OtherTeam,
    /// This pod runs only during [`Fault::NewPod`], and sends before the API has its IP.
    New,
}

impl Pod {
    pub const ALL: [Self; 4] = [Self::Selected, Self::OtherApp, Self::OtherTeam, Self::New];

    pub fn ip(self, node: usize) -> IpAddr {
        Ipv4Addr::new(10, 244, node as u8, 2 + self as u8).into()
    }

    fn target(self, node: usize) -> Target {
        let namespace = if self == Self::OtherTeam { "lab" } else { "shop" };
        Kind::Pod.named(format!("p{node}-{}", self as u8)).within(namespace)
    }
}

impl Sim {
    pub(super) fn create_pods(&mut self) {
        for team in ["shop", "lab"] {
            let namespace = json!({"metadata": {"labels": {"team": team}}});
            self.write(Kind::Namespace.named(team).create(namespace)).unwrap();
        }
        for node in 0..self.shape.nodes {
            for pod in [Pod::Selected, Pod::OtherApp, Pod::OtherTeam] {
                self.create_pod(node, pod);
                self.write_pod_ip(node, pod);
            }
        }
        self.write_egress_entry();
    }

    fn create_pod(&mut self, node: usize, pod: Pod) {
        let app = if pod == Pod::OtherApp { "web" } else { "pay" };
        let object =
            json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node_name(node)}});
        self.write(pod.target(node).create(object)).unwrap();
    }

    fn write_pod_ip(&mut self, node: usize, pod: Pod) {
        self.edit(pod.target(node), json!({"status": {"podIPs": [{"ip": pod.ip(node)}]}}));
    }

    pub(super) fn report_pod_ip(&mut self, node: usize) {
        self.write_pod_ip(node, Pod::New);
    }

    pub(super) fn write_new_pod(&mut self, node: usize) {
        if self.has(Fault::NewPod(node)) {
            self.create_pod(node, Pod::New);
            let delay = self.micros(10_000..1_000_000);
            self.at(self.now + delay, Event::ReportPodIp(node));
        } else {
            self.delete(Pod::New.target(node));
            self.forget_pod(node, Pod::New);
        }
    }

    pub(super) fn write_pod_labels(&mut self, node: usize) {
        let app = if self.has(Fault::Relabelled(node)) { "pay" } else { "web" };
        self.edit(Pod::OtherApp.target(node), json!({"metadata": {"labels": {"app": app}}}));
        self.forget_pod(node, Pod::OtherApp);
    }

    pub(super) fn write_egress_entry(&mut self) {
        let entry = json!({
            "name": "out",
            "address": EGRESS,
            "podSelector": {"matchLabels": {"app": "pay"}},
            "namespaceSelector": {"matchLabels": {"team": "shop"}},
        });
        let entries = if self.has(Fault::EntryRemoved) { json!([]) } else { json!([entry]) };
        self.edit(Kind::Pool.named("lan"), json!({"spec": {"egress": entries}}));
        self.forget_pods();
    }

    /// The operator may act on the entry's removal after the entry is back.
    pub(super) fn note_freed_entry(&mut self, write: &Write) {
        let is_freed = write.new.as_ref().is_some_and(|new| new["spec"]["freed"] == true);
        if is_freed && self.history.iter().any(|pair| pair.0 == Fault::EntryRemoved) {
            self.forget_pods();
        }
    }

    fn forget_pods(&mut self) {
        for node in 0..self.shape.nodes {
            for pod in Pod::ALL {
                self.forget_pod(node, pod);
            }
        }
    }

    pub(super) fn is_selected(&self, node: usize, pod: Pod) -> bool {
        let has_labels = match pod {
            Pod::Selected => true,
            Pod::OtherApp => self.has(Fault::Relabelled(node)),
            Pod::OtherTeam => false,
            Pod::New => self.has(Fault::NewPod(node)),
        };
        has_labels && !self.has(Fault::EntryRemoved)
    }

    /// A node knows its selected pods once its agent has had all that the API says of them.
    pub(super) fn note_known_pods(&mut self, index: usize) {
        let watches = &self.processes[index].watches;
        let is_current = |feed| matches!(watches.get(feed), Some(Some(queue)) if queue.is_empty());
        if !FEEDS.iter().all(is_current) {
            return;
        }
        let spec = self.spec(EGRESS.parse().unwrap());
        if spec.is_some_and(|spec| !spec.freed && spec.settings.egress.is_some()) {
            self.know_pods(index);
        }
    }
}
