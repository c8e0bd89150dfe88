//! Slows down a write that something keeps undoing, such as another controller or a webhook.
//!
//! Only the same write to the same object waits. Any other goes at once.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde_json::Value;

use crate::call::{Call, Kind, Verb};
use crate::time::Time;

/// This many repeats in quick succession are made without a pause.
const FREE_REPEATS: u32 = 4;
/// A repeat is quick if it comes this soon after it could have.
const QUICK: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// These fields differ each time, although the write means the same.
const EVER_NEW: [&str; 2] = ["resourceVersion", "lastTransitionTime"];

/// Identifies a write's object and its content.
#[derive(Clone, Debug)]
pub struct Write {
    object: (Kind, Option<String>, String),
    content: u64,
}

struct Last {
    content: u64,
    repeats: u32,
    next_allowed: Time,
}

#[derive(Default)]
pub struct Repeats {
    last: BTreeMap<(Kind, Option<String>, String), Last>,
    next_sweep: Time,
}

fn hash(value: &Value, hasher: &mut DefaultHasher) {
    match value {
        Value::Object(fields) => {
            for (name, field) in
                fields.iter().filter(|(name, _)| !EVER_NEW.contains(&name.as_str()))
            {
                name.hash(hasher);
                hash(field, hasher);
            }
        }
        Value::Array(items) => items.iter().for_each(|item| hash(item, hasher)),
        plain => plain.hash(hasher),
    }
}

impl Write {
    pub fn of(Call { target, verb }: &Call) -> Option<Self> {
        let (Verb::Create(content) | Verb::Patch(content) | Verb::PatchStatus(content)) = verb
        else {
            return None;
        };
        let mut hasher = DefaultHasher::new();
        hash(content, &mut hasher);
        let object = (target.kind, target.namespace.clone(), target.name.clone());
        Some(Self { object, content: hasher.finish() })
    }

    /// The write counts as a repeat only of one with the same `context`.
    pub fn within(self, context: &impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.content, context).hash(&mut hasher);
        Self { content: hasher.finish(), ..self }
    }
}

impl Repeats {
    /// Until when the write must wait, if it must.
    pub fn waits_until(&self, write: &Write, now: Time) -> Option<Time> {
        let last = self.last.get(&write.object).filter(|last| last.content == write.content)?;
        Some(last.next_allowed).filter(|at| now < *at)
    }

    pub fn succeeded(&mut self, Write { object, content }: Write, now: Time) {
        if self.next_sweep <= now {
            self.next_sweep = now + QUICK;
            self.last.retain(|_, last| now < last.next_allowed + QUICK);
        }
        let is_repeat = |last: &&Last| last.content == content && now < last.next_allowed + QUICK;
        let repeats = self.last.get(&object).filter(is_repeat).map_or(0, |last| last.repeats + 1);
        let pause = repeats.checked_sub(FREE_REPEATS).map_or(Duration::ZERO, |doublings| {
            FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(doublings)).min(LONGEST_PAUSE)
        });
        if repeats == FREE_REPEATS {
            let (kind, _, name) = &object;
            tracing::warn!(
                ?kind,
                name,
                "something keeps undoing a write: repeating it ever more rarely"
            );
        }
        self.last.insert(object, Last { content, repeats, next_allowed: now + pause });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// How many of the writes that are wanted at this pace in ten minutes are made.
    fn made(pace: Duration, content: impl Fn(u32) -> Value) -> usize {
        let mut repeats = Repeats::default();
        let turns = (0..).take_while(|turn| pace * *turn < Duration::from_secs(600));
        let is_made = |turn: &u32| {
            let call = Kind::Node.named("n1").patch_at(&turn.to_string(), content(*turn));
            let write = Write::of(&call).unwrap();
            let is_allowed = repeats.waits_until(&write, pace * *turn).is_none();
            if is_allowed {
                repeats.succeeded(write, pace * *turn);
            }
            is_allowed
        };
        turns.filter(is_made).count()
    }

    #[test]
    fn only_the_same_write_in_quick_succession_is_slowed() {
        let same = |turn| json!({"status": {"conditions": [{"lastTransitionTime": turn}]}});
        assert_eq!(made(Duration::from_millis(20), same), 14);
        assert_eq!(made(Duration::from_secs(3), same), 200);
        assert_eq!(made(Duration::from_millis(200), |turn| json!({"spec": turn % 2})), 3000);
    }
}
