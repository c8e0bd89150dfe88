//! Whether an address's connections are replicated as its pool asks.

use holdfast_crds::{Problem, Reason, VipAssignmentSpec};

use crate::cache::Cache;
use crate::settings::replication::obstacle;

/// Why a crash of the holder would end connections although the pool asks for them to be
/// replicated.
pub fn judge(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    if !spec.settings.connections.replicates() {
        cache.pools.get(&spec.pool).filter(|pool| pool.replicates())?;
        return Some(
            Reason::NotReplicable
                .because(format!("connections are not replicated: {}", obstacle(cache, spec)?)),
        );
    }
    let channel = |node: &String| cache.nodes.get(node)?.report.as_ref()?.replication.as_ref();
    let holder = spec.holder.as_ref()?;
    let trouble = |node: &String| {
        let Some(ours) = channel(node) else {
            return Some(format!(
                "{node} has published no key: check that its agent runs, and is of the operator's release"
            ));
        };
        if let Some(error) = &ours.error {
            return Some(format!("on {node}, {error}"));
        }
        if ours.overflowed {
            return Some(format!(
                "{node} has had to leave connections out: see its log, and spread the addresses over more nodes"
            ));
        }
        let failure = channel(holder)?.failures.iter().find(|failure| failure.node == *node)?;
        Some(format!(
            "{holder} cannot send to {node} ({}): open TCP port {} between the nodes",
            failure.message, ours.port
        ))
    };
    spec.planned().find_map(trouble).map(|message| Reason::ReplicationFailing.because(message))
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{self, Cluster, read};
    use crate::settings;

    #[test]
    fn a_plan_replicates_only_where_every_node_allows_it_and_each_failure_is_named() {
        type Edit = fn(&mut Cluster);
        fn finding(cluster: &mut Cluster, family: &str) {
            cluster.report("n4").findings =
                read(json!([{"affects": "Replication", "family": family, "message": "cure it"}]));
        }
        fn channel<'a>(
            cluster: &'a mut Cluster,
            node: &str,
        ) -> &'a mut holdfast_crds::connections::Replication {
            cluster.report(node).replication.as_mut().unwrap()
        }
        // The pool's mode, a change, whether the plan replicates, and a part of the condition's
        // message.
        let cases: [(&str, Edit, bool, Option<&str>); 11] = [
            ("Layer2", |_| {}, true, None),
            ("BGP", |_| {}, false, Some("with BGP")),
            (
                "Layer2",
                |cluster| cluster.report("n4").cilium = read(json!("Running")),
                false,
                Some("Cilium on n4"),
            ),
            ("Layer2", |cluster| finding(cluster, "IPv4"), false, Some("on n4, cure it")),
            ("Layer2", |cluster| finding(cluster, "IPv6"), true, None),
            (
                "Layer2",
                |cluster| cluster.report("n4").links.clear(),
                false,
                Some("n4 is not on the subnet"),
            ),
            (
                "Layer2",
                |cluster| cluster.report("n2").replication = None,
                true,
                Some("n2 has published no key"),
            ),
            ("Layer2", |cluster| cluster.report("n4").replication = None, true, None),
            (
                "Layer2",
                |cluster| channel(cluster, "n1").error = Some("no".into()),
                true,
                Some("on n1, no"),
            ),
            (
                "Layer2",
                |cluster| channel(cluster, "n2").overflowed = true,
                true,
                Some("n2 has had to leave"),
            ),
            (
                "Layer2",
                |cluster| {
                    channel(cluster, "n1").failures =
                        read(json!([{"node": "n2", "message": "refused"}]))
                },
                true,
                Some("n1 cannot send to n2 (refused): open TCP port 9643"),
            ),
        ];
        for (mode, edit, replicates, message) in cases {
            let pool = json!({"addresses": ["192.0.2.64"], "mode": mode, "connections": {"replicate": true}});
            let mut cluster = Cluster::new().with_pool("lan", pool);
            for node in ["n1", "n2", "n3", "n4"] {
                cluster.report(node).cilium = read(json!("Absent"));
                cluster.report(node).replication = read(json!({"publicKey": "key", "port": 9643}));
            }
            edit(&mut cluster);
            let mut spec = fixture::spec("192.0.2.64", Purpose::Service, "n1", &["n2"]);
            settings::refresh(cluster.facts(), &mut spec);
            assert_eq!(spec.settings.connections.replicates(), replicates, "{message:?}");
            let said = judge(&cluster.cache, &spec).map(|problem| problem.message);
            assert_eq!(said.is_some(), message.is_some(), "{said:?}");
            assert!(said.iter().zip(message).all(|(said, part)| said.contains(part)), "{said:?}");
        }
    }
}
