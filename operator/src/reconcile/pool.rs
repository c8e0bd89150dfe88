//! Creates and frees a pool's control-plane and egress addresses, and writes the pool's status.

use holdfast_cluster::call::{Call, Kind, Reply, difference, parse};
use holdfast_cluster::change::Object;
use holdfast_cluster::selector::Matcher;
use holdfast_crds::condition::READY;
use holdfast_crds::pool::Mode;
use holdfast_crds::{Condition, Problem, Reason, VipAssignmentSpec, VipPool};

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::Cache;
use crate::cache::pools::Pool;
use crate::plans::Plans;
use crate::probe_ahead;

const MOST_QUOTED: usize = 5;

#[derive(Default)]
pub struct PoolReconciler {
    /// The name and the version of a pool that has just been read afresh.
    last_read: Option<(String, String)>,
}

impl PoolReconciler {
    pub fn reconcile(&mut self, cache: &Cache, cx: &mut Context, name: &str) -> Option<Call> {
        let probes = probe_ahead::choose(cx.facts(cache), &cx.health, name, cx.now);
        cx.queue.push_all(Key::Requests, &cx.probe_ahead.set(name, probes), Priority::Low);
        let pool = cache.pools.get(name)?;
        let mut problems = pool.problems.clone();
        problems.extend(create_fixed_addresses(cache, cx, pool));
        problems.extend(selects_no_node(cache, pool));
        let mut awaits_lookup = false;
        for dns_name in pool.names() {
            awaits_lookup |= cx.lookups.follow(&dns_name, cx.now);
        }

        let removed = removed_fixed_addresses(cache, &cx.plans, pool);
        // The watch may be behind, and freeing cannot be undone, so a fresh read must show the same
        // version first.
        if !removed.is_empty()
            && self
                .last_read
                .take_if(|(read, version)| read == name && version == pool.object.version())
                .is_none()
        {
            return Some(Kind::Pool.named(name).get());
        }
        for spec in removed {
            cx.queue.push(Key::Address(spec.address), Priority::Normal);
            cx.plans.intend(VipAssignmentSpec { owners: Vec::new(), ..spec });
        }
        let call = write_status(cx, pool, &problems);
        if awaits_lookup { None } else { call }
    }

    pub fn read_answered(&mut self, name: &str, reply: Reply) {
        self.last_read =
            parse::<VipPool>(reply).ok().map(|pool| (name.into(), pool.version().into()));
    }
}

fn selects_no_node(cache: &Cache, pool: &Pool) -> Option<Problem> {
    let spec = pool.spec();
    let is_used = !spec.addresses.is_empty()
        || spec.dhcp.is_some()
        || spec.egress.iter().any(|entry| entry.node_selector.is_none());
    let has_selector = spec.node_selector.is_some() || !spec.node_selectors.is_empty();
    if !is_used || !has_selector || pool.frozen || spec.mode == Some(Mode::None) {
        return None;
    }
    let matcher = Matcher::with_any(spec.node_selector.as_ref(), &spec.node_selectors);
    (!cache.nodes.registered().any(|(_, info)| matcher.matches(info.labels()))).then(|| {
        Reason::NoEligibleNode
            .because("no Node matches the pool's nodeSelector: correct it, or label the nodes")
    })
}

/// Returns a problem for each address that a Service has already.
fn create_fixed_addresses(cache: &Cache, cx: &mut Context, pool: &Pool) -> Vec<Problem> {
    let mut problems = Vec::new();
    if pool.frozen {
        return problems;
    }
    for &address in &pool.fixed {
        let Some(fixed) = cache.pools.fixed.get(&address) else { continue };
        let spec = match cx.plans.get(address) {
            None => VipAssignmentSpec::unplaced(address, pool.name(), fixed.purpose),
            Some(old) if old.purpose.properties().owned_by_services && !old.freed => {
                problems.push(Reason::AddressTaken.because(format!(
                    "{}: {address} belongs to Service {}, which keeps it: choose another address, or give that Service another",
                    fixed.owner,
                    old.owners.join(", ")
                )));
                continue;
            }
            // The new assignment is created when the old one is gone.
            Some(old) if old.freed || old.purpose != fixed.purpose => continue,
            Some(old) if old.owners == [fixed.owner.as_str()] => continue,
            Some(old) => old.clone(),
        };
        cx.plans.intend(VipAssignmentSpec { owners: vec![fixed.owner.clone()], ..spec });
        cx.queue.push(Key::Address(address), Priority::Urgent);
    }
    problems
}

/// The control-plane and egress addresses that came from the pool, and that no pool lists any more.
fn removed_fixed_addresses(cache: &Cache, plans: &Plans, pool: &Pool) -> Vec<VipAssignmentSpec> {
    if pool.fixed_in_doubt {
        return Vec::new();
    }
    let is_removed = |spec: &&VipAssignmentSpec| {
        let awaits_lookup = spec.purpose.properties().on_control_plane_nodes
            && pool.unresolved.contains(&spec.address.family())
            && pool.control_plane.iter().all(|other| other.family() != spec.address.family());
        !spec.purpose.properties().owned_by_services
            && !spec.purpose.properties().is_borrowed
            && !spec.owners.is_empty()
            && !awaits_lookup
            && cache
                .pools
                .fixed
                .get(&spec.address)
                .is_none_or(|fixed| fixed.purpose != spec.purpose)
    };
    let specs = plans.by_pool.get(pool.name()).filter_map(|address| plans.get(*address));
    specs.filter(is_removed).cloned().collect()
}

fn write_status(cx: &mut Context, pool: &Pool, problems: &[Problem]) -> Option<Call> {
    let old = &pool.object.status;
    let mut status = old.clone().unwrap_or_default();
    cx.histories.of_mut(pool).write_status(&pool.listed, &mut status);
    status.used = cx.plans.by_pool.get(pool.name()).len() as i64;
    status.free = cx.histories.free_in(pool, &cx.plans.taken).to_string();
    let condition = match problems.first() {
        None => {
            let remark = pool.beyond_subnets.map(|range| {
                format!(". {range} is on no node's subnet, so it is announced on the link of the default route, whose router must send it there")
            });
            Condition::holds(
                READY,
                Reason::Usable,
                format!("every entry can be used{}", remark.unwrap_or_default()),
            )
        }
        Some(first) => {
            let mut messages: Vec<_> =
                problems.iter().take(MOST_QUOTED).map(|problem| problem.message.clone()).collect();
            if problems.len() > MOST_QUOTED {
                messages.push(format!("and {} more", problems.len() - MOST_QUOTED));
            }
            Condition::fails(READY, &first.reason.because(messages.join("; ")))
        }
    };
    Condition { observed_generation: pool.object.metadata.generation, ..condition }
        .set(&mut status.conditions, || cx.date());
    let status = Some(status);
    (status != *old).then(|| {
        Kind::Pool
            .named(pool.name())
            .patch_status_at(pool.object.version(), difference(old, &status))
    })
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{self, Cluster};
    use crate::settings;

    #[test]
    fn a_pool_without_its_last_entry_frees_the_address_and_says_if_it_is_empty() {
        for (fields, reason) in [
            (json!({}), Some(Reason::Empty)),
            (json!({"egress": [], "addresses": []}), Some(Reason::Empty)),
            (json!({"mode": "BGP", "rebalance": true}), Some(Reason::Empty)),
            (json!({"egress": [], "addresses": ["192.0.2.64"]}), None),
            (json!({"dhcp": {}}), None),
        ] {
            let mut spec = fixture::spec("192.0.2.51", Purpose::Egress, "n1", &[]);
            spec.owners = vec!["billing".into()];
            let cluster = Cluster::new()
                .with_pool("lan", fields.clone())
                .with_stored(spec.clone(), json!({}));
            let pool = cluster.cache.pools.get("lan").unwrap();
            assert_eq!(pool.problems.first().map(|problem| problem.reason), reason, "{fields}");
            assert_eq!(removed_fixed_addresses(&cluster.cache, &cluster.cx.plans, pool), [spec]);
        }
    }

    #[test]
    fn a_mistake_in_an_egress_entry_affects_no_other_entry() {
        let invalid = json!({"matchExpressions": [{"key": "a", "operator": "Near"}]});
        for (field, value, is_widened) in [
            ("destinations", json!(["203.0.113/24"]), true),
            ("excludedDestinations", json!(["x"]), true),
            ("podSelector", invalid.clone(), true),
            ("namespaceSelector", invalid.clone(), true),
            ("nodeSelector", invalid, false),
        ] {
            let mut bad = json!({"name": "bad", "address": "192.0.2.51", "podSelector": {}});
            bad[field] = value;
            let good = json!({"name": "good", "address": "192.0.2.52", "podSelector": {}});
            let mut cluster = Cluster::new().with_pool("lan", json!({"egress": [bad, good]}));
            let pool = cluster.cache.pools.get("lan").unwrap();
            assert!(pool.problems[0].message.starts_with(&format!("bad: {field}: ")), "{field}");
            create_fixed_addresses(&cluster.cache, &mut cluster.cx, pool);
            let mut specs: Vec<_> = cluster.cx.plans.all().cloned().collect();
            for spec in &mut specs {
                settings::refresh(cluster.facts(), spec);
                assert!(spec.settings.egress.is_some(), "{field}");
            }
            assert_eq!(specs[1].egress_rank() < specs[0].egress_rank(), is_widened, "{field}");
        }
    }
}
