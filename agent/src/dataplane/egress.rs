//! What the kernel must be given when the egress rules change.

use std::collections::VecDeque;
use std::sync::Arc;

use super::command::Command;
use crate::model::egress::EgressRules;

#[derive(Default)]
pub struct EgressState {
    /// While there are none, the last process's rules and routes stay as they are.
    rules: Option<Arc<EgressRules>>,
    rules_are_stale: bool,
    relays_are_stale: bool,
}

impl EgressState {
    fn is_in_use(&self) -> bool {
        self.rules.as_ref().is_some_and(|rules| !rules.layout.rules.is_empty())
    }

    pub fn set(&mut self, new: Arc<EgressRules>, out: &mut VecDeque<Command>) {
        let was_in_use = self.is_in_use();
        let old = self.rules.replace(new.clone());
        self.rules_are_stale = true;
        self.relays_are_stale |=
            old.is_none_or(|old| old.layout.rules != new.layout.rules || old.held != new.held);
        if self.is_in_use() != was_in_use {
            out.push_back(Command::FollowRoutes(!was_in_use));
            // Without the routes, other nodes' pods would be taken for hosts outside the cluster.
            out.push_back(Command::ReadNetwork);
        }
    }

    /// The kernel drops a link's routes when the link goes down.
    pub fn network_was_read(&mut self) {
        self.relays_are_stale |= self.is_in_use();
    }

    pub fn update(&mut self, out: &mut VecDeque<Command>) {
        let Some(rules) = &self.rules else { return };
        if std::mem::take(&mut self.rules_are_stale) {
            out.push_back(Command::SetEgress(rules.clone()));
            if self.is_in_use() {
                out.push_back(Command::ClearStuckFlows(rules.clone()));
            }
        }
        if std::mem::take(&mut self.relays_are_stale) {
            out.push_back(Command::SetRelays(rules.clone()));
        }
    }
}
