//! Which Services the old tools serve, by their load balancer class.

use holdfast_cluster::view::Service;
use holdfast_crds::names::CLASS;
use holdfast_operator::cache::request::Classes;

use super::notes::{Fate, Notes};
use super::source::Source;

/// The Services that one installation of an old tool serves.
#[derive(Clone, PartialEq)]
pub struct Scope {
    pub class: Option<String>,
    /// Whether it serves the Services that have no class.
    pub classless: bool,
}

impl Scope {
    pub fn has(&self, class: Option<&String>) -> bool {
        class.map_or(self.classless, |class| self.class.as_ref() == Some(class))
    }
}

/// The scopes of all the installations in the input.
#[derive(Default)]
pub struct Served<'a>(Vec<(&'a Source, Scope)>);

pub fn ask_for(class: &str) -> String {
    format!("give the operator --extra-class={class} (chart: operator.extraClasses)")
}

impl<'a> Served<'a> {
    pub fn add(&mut self, source: &'a Source, scope: Scope) {
        self.0.push((source, scope));
    }

    fn has_classless(&self) -> bool {
        self.0.is_empty() || self.0.iter().any(|(_, scope)| scope.classless)
    }

    /// Holdfast would take Services that none of the old tools did.
    pub fn note_classless(&self, notes: &Notes) {
        if !self.has_classless() {
            for (source, _) in &self.0 {
                notes.add(Fate::ToDo, source, "it leaves Services with no class alone, so give the operator --classless=false (chart: operator.classless)");
            }
        }
    }

    /// Returns whether the Service is an old tool's, and reports it if it is not.
    pub fn check(&self, source: &Source, service: &Service, notes: &Notes) -> bool {
        let class = service.spec.load_balancer_class.as_ref().filter(|class| *class != CLASS);
        let is_known = |class: &&String| {
            let tools = ["kube-vip", "metallb", "io.cilium/l2-announcer", "io.cilium/bgp"];
            tools.iter().any(|tool| class.contains(tool))
                || self.0.iter().any(|(_, scope)| scope.has(Some(class)))
        };
        let others = class.filter(is_known).into_iter().cloned().collect();
        let is_served = Classes { classless: self.has_classless(), others }.serve(service);
        match (is_served, class) {
            (true, None) => {}
            (true, Some(class)) => {
                notes.add(Fate::ToDo, source, format!("its class cannot change, so {}", ask_for(class)))
            }
            (false, Some(class)) => notes.add(Fate::Changed, source, format!("its class {class} is left alone: if the old tool serves it, give the operator --extra-class={class}, and a pool its address")),
            (false, None) => notes.add(Fate::Irrelevant, source, "the old tool does not serve it"),
        }
        is_served
    }
}
