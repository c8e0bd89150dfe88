//! Each fault begins, has its effect, and ends.

use holdfast_agent::model::reservation::RECENT;
use holdfast_cluster::call::{Kind, Target};
use holdfast_crds::names;
use serde_json::json;

use super::Fault::{self, *};
use super::process::Message;
use super::{Event, Lan, Sim, Step, Who, node_name, own_addresses};
use crate::lab::api::text;
use crate::lab::wait::millis;

impl Sim {
    pub(super) fn has(&self, fault: Fault) -> bool {
        self.faults.iter().any(|pair| pair.0 == fault)
    }

    /// Returns whether a process's machine runs. A node has the number of its agent.
    pub(super) fn is_awake(&self, process: usize) -> bool {
        let Who::Agent(node) = self.who(process) else { return true };
        !self
            .faults
            .iter()
            .any(|pair| matches!(pair.0, Crashed(down) | Paused(down, _) if down == node))
    }

    pub(super) fn is_running(&self, process: usize) -> bool {
        self.processes[process].program.is_some()
            && self.is_awake(process)
            && !self.has(Frozen(self.who(process)))
    }

    pub(super) fn reaches_api(&self, process: usize) -> bool {
        !self.has(ApiDown) && !self.has(NoApi(self.who(process))) && self.is_awake(process)
    }

    pub(super) fn has_carrier(&self, node: usize, lan: Lan) -> bool {
        !self.has(NoCarrier(node)) && !self.has(SwitchOff) && !self.has(Unplugged(node, lan))
    }

    fn is_connected(&self, node: usize, lan: Lan) -> bool {
        self.is_awake(node)
            && self.has_carrier(node, lan)
            && !self.has(Cut(node))
            && !self.has(DeadEnd(node, lan))
    }

    pub(super) fn can_speak(&self, node: usize, lan: Lan) -> bool {
        self.faults.is_empty() || self.is_connected(node, lan) && !self.has(Mute(node))
    }

    pub(super) fn can_listen(&self, node: usize, lan: Lan) -> bool {
        self.faults.is_empty() || self.is_connected(node, lan) && !self.has(Deaf(node))
    }

    /// Returns whether a fault loses the frames of this one direction between two nodes.
    pub(super) fn is_parted(&self, from: usize, to: usize, lan: Lan) -> bool {
        self.has(OneWay(from, to))
            || self.has(Apart(from, to, lan))
            || self.has(Apart(to, from, lan))
    }

    pub(super) fn passes(&self, from: usize, to: usize, lan: Lan) -> bool {
        self.can_speak(from, lan) && self.can_listen(to, lan) && !self.is_parted(from, to, lan)
    }

    /// Returns whether packets pass both ways between two nodes. A node always reaches itself.
    pub(super) fn can_talk(&self, one: usize, other: usize, lan: Lan) -> bool {
        one == other || self.passes(one, other, lan) && self.passes(other, one, lan)
    }

    pub(super) fn delete(&mut self, target: Target) -> bool {
        let version =
            self.store.get(&target).map(|object| text(&object["metadata"]["resourceVersion"]));
        version.is_some_and(|version| self.write(target.delete_at(&version)).is_ok())
    }

    pub(super) fn edit(&mut self, target: Target, patch: serde_json::Value) {
        // The object may be gone.
        let _ = self.write(target.patch(patch));
    }

    pub(super) fn begin(&mut self, Step { lasts, fault, .. }: Step) {
        let overlaps = matches!(fault, Paused(node, _) | Crashed(node) if !self.is_awake(node));
        let needs_api = matches!(
            fault,
            Move(_)
                | Drained(_)
                | NodeDeleted(_)
                | ServiceDeleted(_)
                | AssignmentDeleted
                | LabelRemoved
                | Restore
                | Cordoned(_)
                | NewPod(_)
                | Relabelled(_)
                | EntryRemoved
        );
        if self.has(fault) || overlaps || (needs_api && self.has(ApiDown)) {
            return;
        }
        self.say(format_args!("BEGIN {fault:?}"));
        self.expose_connections(fault, millis(lasts));
        self.check_fault(fault, true);
        let first = self.checks.first;
        let ends = self.now + millis(lasts);
        let assignment =
            Kind::Assignment.named(first.map(|address| address.name()).unwrap_or_default());
        let holders: Vec<_> =
            first.iter().flat_map(|address| self.checks.holders(*address)).collect();
        match fault {
            Crashed(node) => {
                for process in self.programs_on(node) {
                    self.stop(process);
                }
                for address in self.machines[node].addresses.clone().into_keys() {
                    self.remove_address(node, address);
                }
                self.machines[node].filters.clear();
                self.machines[node].connection_rules.clear();
                self.machines[node].avoidance = Default::default();
                self.machines[node].flows = Default::default();
                self.machines[node].egress = Default::default();
                self.machines[node].disk.heartbeat = None;
            }
            Stopped(Who::Agent(node)) => self.stop(node),
            Stopped(Who::Operator(replica)) => self.stop(self.shape.nodes + replica),
            Paused(node, true) => {
                if millis(lasts) > RECENT {
                    self.harm.slept.insert(node);
                }
                if let Some((_, made)) = &mut self.machines[node].disk.heartbeat {
                    *made += millis(lasts);
                }
                for process in self.programs_on(node) {
                    self.processes[process].epoch += millis(lasts);
                }
                for entry in self.machines[node].addresses.values_mut() {
                    entry.0 += millis(lasts);
                }
            }
            Move(node) => self.edit(assignment, json!({"spec": {"successor": node_name(node)}})),
            Restore => self.snapshot = Some(self.store.clone()),
            NodeDeleted(node) => {
                self.delete(Kind::Node.named(node_name(node)));
            }
            SessionReset(node) => self.router.drop_session(node),
            LeasesLost => self.dhcp.lose_leases(),
            MappingsLost => self.upnp.lose_mappings(),
            ServiceDeleted(number) => {
                let target = Kind::Service.named(format!("s{number}")).within("default");
                let Some(service) = self.store.get(&target) else { return };
                let addresses = own_addresses(service).iter().map(ToString::to_string).collect();
                self.deleted.insert(number, addresses);
                self.delete(target);
            }
            Duplicate(delay) => {
                if let Some(address) = first {
                    self.add_foreign_host(fault, address, delay, true);
                }
            }
            Occupied(delay) if self.shape.static_pods == 0 => {
                self.add_foreign_host(fault, self.next_unused_address(), delay, false);
                // The host has been there for a while when the Service comes.
                self.at(self.now + millis(1000), Event::CreateService);
            }
            AssignmentDeleted => {
                self.delete(assignment);
                // Whoever deletes a freed assignment by hand ends its reservation early.
                self.harm.retired.retain(|address, _| Some(*address) != first);
            }
            AddressRemoved => {
                for (node, address) in holders.into_iter().zip(first) {
                    self.remove_address(node, address);
                    self.tell_node(node, || Message::Network);
                }
            }
            LabelRemoved => {
                for (node, address) in holders.into_iter().zip(first) {
                    self.edit(
                        Kind::Node.named(node_name(node)),
                        json!({"metadata": {"labels": {names::has_ip(address): null}}}),
                    );
                }
            }
            _ => {}
        }
        self.faults.push((fault, ends));
        self.history.push((fault, ends));
        self.at(ends, Event::End(fault));
        self.notice(fault);
    }

    /// Tells the programs what their kernels, their health checks and other controllers would.
    fn notice(&mut self, fault: Fault) {
        match fault {
            Cordoned(node) => {
                let patch = json!({"spec": {"unschedulable": self.has(fault)}});
                self.edit(Kind::Node.named(node_name(node)), patch);
            }
            NewPod(node) => self.write_new_pod(node),
            Relabelled(node) => self.write_pod_labels(node),
            EntryRemoved => self.write_egress_entry(),
            NoCarrier(node) | Unplugged(node, _) => self.tell_node(node, || Message::Network),
            SwitchOff => {
                for node in 0..self.shape.nodes {
                    self.tell_node(node, || Message::Network);
                }
            }
            ApiServerUnready(node) => self.tell_node(node, || Message::Checked),
            ProxyDown(node) => self.tell_node(node, || Message::ProxyChecked),
            Drained(node) | NotReady(node) => self.write_node_state(node),
            PodsGone(_) => self.write_endpoints(),
            _ => {}
        }
    }

    pub(super) fn end(&mut self, fault: Fault) {
        self.say(format_args!("END {fault:?}"));
        self.check_fault(fault, false);
        self.faults.retain(|pair| pair.0 != fault);
        self.notice(fault);
        match fault {
            SwitchOff => self.cache.clear(),
            Restore => {
                self.restore_etcd();
                // No API server runs during a restore, and none starts as quickly as this.
                self.begin(Step { at: 0, lasts: 1000, fault: ApiDown });
            }
            NodeDeleted(node) => self.register(node),
            ServiceDeleted(number) => {
                match self.deleted.remove(&number) {
                    // A Service cannot ask a DHCP pool for an address.
                    Some(old) if self.random.bool() && !self.shape.features.dhcp => {
                        self.create_service(&old)
                    }
                    _ => self.create_service(&[]),
                }
            }
            Duplicate(_) | Occupied(_) => self.remove_foreign_host(fault),
            Paused(node, _) => {
                for (address, (lapses, _)) in self.machines[node].addresses.clone() {
                    let delay = self.micros(0..400_000);
                    self.at(lapses.max(self.now + delay), Event::Lapse(node, address));
                }
            }
            _ => {}
        }
        for node in 0..self.shape.nodes {
            self.prompt_cilium(&node_name(node));
        }
        for process in 0..self.processes.len() {
            let who = self.who(process);
            if self.processes[process].program.is_none()
                && self.is_awake(process)
                && !self.has(Stopped(who))
                && !self.has(Frozen(who))
            {
                self.start(process);
            } else {
                if [ApiDown, NoApi(who)].contains(&fault) {
                    self.lose_watches(process);
                }
                self.resume(process);
            }
        }
    }
}
