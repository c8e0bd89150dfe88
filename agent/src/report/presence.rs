//! This node's Lease and its VipNode, which lists its links.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, difference, parse};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::timing::{AGENT_LEASE, AGENT_RENEWAL};
use holdfast_crds::{VipNode, VipNodeSpec, names};
use serde_json::{Value, json};

const RETRY_PRUNED_AFTER: Duration = Duration::from_secs(10);
/// For five seconds after a definition's upgrade, watches still drop the new fields, and they are
/// never sent that version again. A change of this annotation gives them a newer one.
const REWRITTEN: &str = "holdfast.dev/rewritten";

#[derive(Default)]
pub struct Lease {
    /// When to renew the Lease, or `None` while a renewal is on its way.
    pub due: Option<Time>,
    sent: Time,
    missing: bool,
    /// When and why the API server last refused a renewal. The text changes as often as the Lease
    /// should.
    pub refusal: Option<String>,
    next_refusal: Time,
}

impl Lease {
    pub fn renew(&mut self, node: &str, calendar: Calendar, now: Time) -> Option<Call> {
        self.due.take_if(|due| *due <= now)?;
        self.sent = now;
        let spec = json!({"holderIdentity": node, "leaseDurationSeconds": AGENT_LEASE.as_secs(), "renewTime": calendar.micros(now)});
        let lease = Kind::Lease.named(names::agent_lease(node));
        let content = json!({"spec": spec});
        Some(if self.missing { lease.create(content) } else { lease.patch(content) })
    }

    /// If the renewal has succeeded, returns when it was sent.
    pub fn answered(&mut self, reply: &Reply, calendar: Calendar, now: Time) -> Option<Time> {
        match reply {
            Ok(_) => self.refusal = None,
            Err(Failure::Refused(why)) if self.next_refusal <= now => {
                self.next_refusal = now + AGENT_RENEWAL / 2;
                self.refusal = Some(format!("{}: {why:.500}", calendar.seconds(now)));
            }
            Err(_) => {}
        }
        let was_missing = std::mem::replace(&mut self.missing, *reply == Err(Failure::NotFound));
        let pause = match reply {
            Ok(_) => (self.sent + AGENT_RENEWAL).saturating_sub(now),
            Err(Failure::NotFound) if !was_missing => Duration::ZERO,
            Err(_) => Duration::from_secs(1),
        };
        self.due = Some(now + pause);
        reply.is_ok().then_some(self.sent)
    }
}

#[derive(Default)]
pub struct VipNodeWriter {
    pub wanted: VipNodeSpec,
    /// What the API has, once that is known.
    pub stored: Option<Option<VipNodeSpec>>,
    /// The content of the write that is on its way.
    writing: Option<VipNodeSpec>,
    /// What was last written, and what the API made of it. An older definition drops the fields
    /// that it does not know.
    pruned: Option<(VipNodeSpec, VipNodeSpec)>,
    /// When to try those fields again, because the definition may have been upgraded.
    retry_pruned: Time,
    /// What was last written, if the API has kept all of it.
    accepted: Option<VipNodeSpec>,
    /// Until then the watch may not yet show the last write.
    pub pause: Option<Time>,
}

impl VipNodeWriter {
    pub fn write(&mut self, node: &str, now: Time) -> Option<Call> {
        self.pause.take_if(|until| *until <= now);
        if self.writing.is_some() || self.pause.is_some() {
            return None;
        }
        self.pruned.take_if(|_| self.retry_pruned <= now);
        let stored = self.stored.as_ref()?;
        let is_final = |stored: &VipNodeSpec| {
            *stored == self.wanted
                || self
                    .pruned
                    .as_ref()
                    .is_some_and(|(sent, kept)| *sent == self.wanted && kept == stored)
        };
        let call = match stored {
            None => Kind::Report.named(node).create(json!({"spec": self.wanted})),
            Some(stored) if is_final(stored) => return None,
            Some(stored) => {
                let mut patch = json!({"spec": difference(stored, &self.wanted)});
                if self.accepted.as_ref() == Some(&self.wanted)
                    && only_lacks_fields(stored, &self.wanted)
                {
                    let round = now.as_secs() / RETRY_PRUNED_AFTER.as_secs();
                    patch["metadata"] = json!({"annotations": {REWRITTEN: round.to_string()}});
                }
                Kind::Report.named(node).patch(patch)
            }
        };
        self.writing = Some(self.wanted.clone());
        Some(call)
    }

    pub fn answered(&mut self, reply: Reply, now: Time) {
        self.pause =
            Some(now + reply.as_ref().err().map_or(Duration::from_millis(200), Failure::backoff));
        let kept = parse::<VipNode>(reply).ok().map(|report| report.spec);
        self.accepted = kept.clone().filter(|kept| self.writing.as_ref() == Some(kept));
        self.retry_pruned = now + RETRY_PRUNED_AFTER;
        // A patch that met another version can differ in anything, and is worth another try.
        self.pruned = self
            .writing
            .take()
            .zip(kept)
            .filter(|(sent, kept)| sent != kept && only_lacks_fields(kept, sent));
    }
}

fn only_lacks_fields(kept: &VipNodeSpec, sent: &VipNodeSpec) -> bool {
    kept.links.len() == sent.links.len() && is_part_of(&json!(kept), &json!(sent))
}

/// Whether `part` is `whole` with some fields left out, at any depth.
fn is_part_of(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(fields), _) => {
            fields.iter().all(|(name, value)| is_part_of(value, &whole[name]))
        }
        (Value::Array(items), Value::Array(all)) => {
            items.len() == all.len()
                && items.iter().zip(all).all(|(item, whole)| is_part_of(item, whole))
        }
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{Family, Link};

    use super::*;
    use crate::model::fixture::link;

    #[test]
    fn a_dropped_field_is_written_again_after_a_while() {
        let wanted = VipNodeSpec { label_error: Some("no".into()), ..VipNodeSpec::default() };
        let stored = Some(Some(VipNodeSpec::default()));
        let mut writer = VipNodeWriter { wanted, stored, ..VipNodeWriter::default() };
        assert!(writer.write("n1", Time::ZERO).is_some());
        writer.answered(Ok(json!(VipNode::new("n1", VipNodeSpec::default()))), Time::ZERO);
        assert!(writer.write("n1", RETRY_PRUNED_AFTER / 2).is_none());
        assert!(writer.write("n1", RETRY_PRUNED_AFTER).is_some());
    }

    #[test]
    fn a_field_that_only_the_watch_has_dropped_is_written_with_a_change_that_watches_will_see() {
        let wanted = VipNodeSpec { label_error: Some("no".into()), ..VipNodeSpec::default() };
        let whole = json!(VipNode::new("n1", wanted.clone()));
        let stored = Some(Some(VipNodeSpec::default()));
        let mut writer = VipNodeWriter { wanted, stored, ..VipNodeWriter::default() };
        for (seconds, round) in [(0, None), (1, Some("0")), (9, Some("0")), (10, Some("1"))] {
            let now = Duration::from_secs(seconds);
            let mut patch = json!({"spec": {"labelError": "no"}});
            if let Some(round) = round {
                patch["metadata"] = json!({"annotations": {REWRITTEN: round}});
            }
            assert_eq!(writer.write("n1", now), Some(Kind::Report.named("n1").patch(patch)));
            writer.answered(Ok(whole.clone()), now);
        }
    }

    #[test]
    fn a_write_is_final_if_an_older_definition_has_only_dropped_fields_of_it() {
        let with_links = |links| VipNodeSpec { links, ..VipNodeSpec::default() };
        let routed = Link { default_routes: vec![Family::IPv4], ..link(1) };
        let sent =
            VipNodeSpec { label_error: Some("no".into()), ..with_links(vec![routed.clone()]) };
        for (kept, is_final) in
            [(vec![routed], true), (vec![link(1)], true), (vec![link(2)], false), (vec![], false)]
        {
            assert_eq!(only_lacks_fields(&with_links(kept.clone()), &sent), is_final, "{kept:?}");
        }
    }
}
