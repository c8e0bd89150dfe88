//! Judging from outside: by kernels, packets and API objects.

use holdfast_cluster::call::Kind;
use holdfast_crds::names::SERVICE_CONDITION;
use serde_json::Value;

use super::Lab;
use crate::lab::api::{condition, items, name_of, text};
use crate::lab::{net, tools, wait};

impl Lab {
    /// The nodes whose kernels have the address.
    pub fn holders(&self, address: &str) -> Vec<String> {
        self.nodes.iter().filter(|node| net::has(node, address)).cloned().collect()
    }

    pub fn standbys(&self, address: &str) -> Vec<String> {
        items(&self.api.assignment(address)["spec"]["standbys"]).iter().map(text).collect()
    }

    /// The node that spec, status, label and kernel all name.
    pub fn agreed(&self, address: &str) -> Option<String> {
        let assignment = self.api.assignment(address);
        let holder = assignment["spec"]["holder"].as_str()?;
        let reported = assignment["status"]["holder"] == holder
            && condition(&assignment, "Ready").starts_with("True");
        (reported && self.api.labelled(address) == [holder] && net::has(holder, address))
            .then(|| holder.into())
    }

    /// Waits until one node, which is none of `not`, is [`Self::agreed`] for all the addresses.
    #[track_caller]
    pub fn moved(&self, addresses: &[&str], not: &[&str]) -> String {
        wait::found(&format!("{addresses:?} settle on one node, and not on {not:?}"), || {
            let holder =
                self.agreed(addresses[0]).filter(|holder| !not.contains(&holder.as_str()))?;
            addresses[1..]
                .iter()
                .all(|address| self.agreed(address).as_ref() == Some(&holder))
                .then_some(holder)
        })
    }

    /// Waits until one node, which is none of `not`, is [`Self::agreed`] for all the addresses, and
    /// no other kernel has them.
    #[track_caller]
    pub fn settled(&self, addresses: &[&str]) -> String {
        wait::found(&format!("only one node has {addresses:?}"), || {
            let holder = self.moved(addresses, &[]);
            self.only(&holder, addresses).then_some(holder)
        })
    }

    /// This node's kernel has the addresses, and no other does.
    pub fn only(&self, node: &str, addresses: &[&str]) -> bool {
        addresses.iter().all(|address| self.holders(address) == [node])
    }

    /// How often any node has claimed an address.
    pub fn claims(&self) -> usize {
        self.nodes
            .iter()
            .map(|node| self.run.log(node, super::AGENT).matches("holding").count())
            .sum()
    }

    /// Waits until no agent reports the node as silent. A move to a node that has just
    /// returned is refused until then.
    #[track_caller]
    pub fn await_answering(&self, node: &str) {
        let mac = self.uplink(node).mac(node);
        wait::until(&format!("no agent finds {node} silent"), || {
            let reach = |report: &Value| items(&report["spec"]["reach"]);
            let is_listed = |link: &Value| {
                link["isolated"] != true && link["silentMacs"].to_string().contains(&mac)
            };
            let reports = self.api.list(Kind::Report);
            !reports.iter().any(|report| {
                let host = text(&report["metadata"]["name"]);
                // An agent that the lab has not started is one of a kubelet's.
                let is_labs = self.run.names_on(&host).iter().any(|name| name == super::AGENT);
                let is_running = !is_labs || self.run.id(&host, super::AGENT).is_some();
                is_running && reach(report).iter().any(is_listed)
            })
        });
    }

    /// Asks for a planned move, and waits for it.
    #[track_caller]
    pub fn move_to(&self, addresses: &[&str], node: &str) {
        self.await_answering(node);
        self.edit(
            Kind::Assignment,
            &name_of(addresses[0]),
            &format!("spec: {{successor: {node}}}"),
        );
        wait::until(&format!("{addresses:?} are on {node}"), || self.settled(addresses) == node);
    }

    /// Moves the address to a node that may just have returned. That is refused until its agent has
    /// reported again.
    #[track_caller]
    pub fn move_when_eligible(&self, address: &str, node: &str) {
        wait::until(&format!("{address} is on {node}"), || {
            self.holdfast(&format!("move {address} {node} --timeout 5s"));
            self.agreed(address).is_some_and(|holder| holder == node)
        });
    }

    /// The nodes that drain the address, each with the connections that it has counted.
    pub fn draining(&self, address: &str) -> Vec<(String, Option<u64>)> {
        let assignment = self.api.assignment(address);
        let counted = |drain: &Value| {
            let node = text(&drain["node"]);
            let progress = &assignment["status"]["draining"][&node];
            (node, if progress["id"] == drain["id"] { progress["flows"].as_u64() } else { None })
        };
        items(&assignment["spec"]["draining"]).iter().map(counted).collect()
    }

    /// The sum of an agent's metric over all its labels.
    pub fn metric(&self, node: &str, name: &str) -> f64 {
        let page = self.monitor(node, super::AGENT, "/metrics").unwrap_or_default();
        page.lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    /// Waits until each standby of the addresses has exactly this many copies of connections.
    #[track_caller]
    pub fn await_copies(&self, addresses: &[&str], count: usize) {
        wait::until(&format!("the standbys have {count} copies"), || {
            let standbys: Vec<_> =
                addresses.iter().flat_map(|address| self.standbys(address)).collect();
            let has_them = |node: &String| {
                self.metric(node, "holdfast_replicated_connections") == count as f64
            };
            !standbys.is_empty() && standbys.iter().all(has_them)
        });
    }

    /// Each assignment's holder and standbys.
    pub fn plans(&self) -> Vec<(String, Vec<String>)> {
        let plan = |found: &Value| {
            (
                text(&found["spec"]["holder"]),
                items(&found["spec"]["standbys"]).iter().map(text).collect(),
            )
        };
        self.api.list(Kind::Assignment).iter().map(plan).collect()
    }

    /// The exit code of `kubectl holdfast`, and both outputs with their spacing made even.
    pub fn holdfast(&self, arguments: &str) -> (i32, String) {
        // kubectl would only find this program and run it, and takes far longer to start.
        let outcome = tools::attempt(
            &mut self.api.command(&format!("exec kubectl-holdfast {arguments}")),
            "",
        );
        (
            outcome.code.unwrap(),
            (outcome.errors + &outcome.out).split_whitespace().collect::<Vec<_>>().join(" "),
        )
    }

    /// Waits until `kubectl holdfast` ends with this code, and says all of these parts.
    #[track_caller]
    pub fn await_holdfast(&self, arguments: &str, code: i32, parts: &[&str]) {
        let mut last = Default::default();
        wait::until(&format!("`{arguments}` ends with {code} and says {parts:?}"), || {
            let said = self.holdfast(arguments);
            if said != last {
                eprintln!("{arguments}: {said:?}");
            }
            last = said;
            last.0 == code && parts.iter().all(|part| last.1.contains(part))
        });
    }

    /// Waits for a Service's status to have an address, and returns all that it has.
    #[track_caller]
    pub fn addresses_of(&self, service: &str) -> Vec<String> {
        wait::found(&format!("{service} has an address"), || {
            Some(self.api.published(service)).filter(|all| !all.is_empty())
        })
    }

    /// Waits until a condition, spelled `status reason: message`, has all of these parts.
    #[track_caller]
    pub fn await_condition(&self, kind: Kind, name: &str, condition_type: &str, parts: &[&str]) {
        wait::until(&format!("{condition_type} of {kind:?} {name} says {parts:?}"), || {
            let said = condition(&self.api.get(kind, name), condition_type);
            parts.iter().all(|part| said.contains(part))
        });
    }

    /// Waits until a Service's condition and one of its Events say why it waits.
    #[track_caller]
    pub fn await_refusal(&self, service: &str, parts: &[&str]) {
        self.await_condition(
            Kind::Service,
            service,
            SERVICE_CONDITION,
            &[&["False"], parts].concat(),
        );
        wait::until(&format!("an Event of {service} says {parts:?}"), || {
            let events = self.api.events(service.rsplit('/').next().unwrap());
            events.lines().any(|event| parts.iter().all(|part| event.contains(part)))
        });
    }
}
