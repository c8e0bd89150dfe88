//! Each node's Cilium agent is modelled as far as it copies labels from the Node to the CiliumNode.

use holdfast_cluster::call::{Kind, difference};
use holdfast_crds::names;
use serde_json::{Value, json};

use super::checks::labelled;
use super::{EGRESS, Event, Fault, Sim, node_name};

impl Sim {
    pub(super) fn install_cilium(&mut self) {
        for node in 0..self.shape.nodes {
            self.write(Kind::CiliumNode.named(node_name(node)).create(json!({}))).unwrap();
            self.copy_labels(node);
        }
        let selector = json!({"matchLabels": {names::has_ip(EGRESS.parse().unwrap()): "true"}});
        let spec = json!({"egressGateway": {"nodeSelector": selector, "egressIP": EGRESS}});
        self.write(Kind::CiliumPolicy.named("out").create(json!({"spec": spec}))).unwrap();
    }

    /// The node's Cilium will soon look at its Node.
    pub(super) fn prompt_cilium(&mut self, name: &str) {
        if let Some(node) =
            (0..self.shape.nodes).find(|node| self.shape.egress && node_name(*node) == name)
        {
            let delay = self.micros(2000..60_000);
            self.at(self.now + delay, Event::CopyLabels(node));
        }
    }

    /// Cilium writes only if the Node differs from its own last view, and then replaces all labels
    /// and annotations.
    pub(super) fn copy_labels(&mut self, node: usize) {
        if self.has(Fault::CiliumStalled(node)) || !self.reaches_api(node) {
            return;
        }
        let name = node_name(node);
        let Some(labels) =
            self.store.get(&Kind::Node.named(&name)).map(|node| node["metadata"]["labels"].clone())
        else {
            return;
        };
        if self.machines[node].ciliums_view == labels {
            return;
        }
        let copy = self.store.get(&Kind::CiliumNode.named(&name)).unwrap_or(&Value::Null);
        let present = &copy["metadata"]["labels"];
        let patch =
            json!({"metadata": {"labels": difference(present, &labels), "annotations": null}});
        self.write(Kind::CiliumNode.named(name).patch(patch)).unwrap();
        self.machines[node].ciliums_view = labels;
    }

    /// Describes a CiliumNode that does not carry the same addresses' labels as its Node.
    pub(super) fn stale_cilium_node(&self) -> Option<String> {
        self.store.all(Kind::CiliumNode).find_map(|cilium| {
            let name = cilium["metadata"]["name"].as_str()?;
            let copy = labelled(Some(cilium));
            let original = labelled(self.store.get(&Kind::Node.named(name)));
            (copy != original).then(|| {
                format!("the CiliumNode {name} carries {copy:?}, and the Node {original:?}")
            })
        })
    }
}
