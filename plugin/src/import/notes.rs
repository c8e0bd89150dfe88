//! The report of what became of each object and setting.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::source::Source;

/// The report has this order, so that what needs attention comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// The object is not a load balancer's configuration.
    Irrelevant,
    Converted,
    Unnecessary,
    /// The setting was converted, but behaves a little differently.
    Changed,
    /// The user has to do something that a manifest cannot.
    ToDo,
    Unsupported,
    Skipped,
}

impl Fate {
    fn word(self) -> &'static str {
        match self {
            Self::Irrelevant => "irrelevant",
            Self::Converted => "converted",
            Self::Unnecessary => "unnecessary",
            Self::Changed => "changed",
            Self::ToDo => "to do",
            Self::Unsupported => "unsupported",
            Self::Skipped => "skipped",
        }
    }

    fn is_lost(self) -> bool {
        self >= Self::ToDo
    }
}

struct Note {
    fate: Fate,
    object: String,
    /// Empty for a note on the whole object.
    setting: String,
    why: String,
}

#[derive(Default)]
pub struct Notes(RefCell<Vec<Note>>);

impl Notes {
    pub fn add(&self, fate: Fate, source: &Source, why: impl Display) {
        self.add_for(fate, source, "", why);
    }

    pub fn add_for(&self, fate: Fate, source: &Source, setting: &str, why: impl Display) {
        source.is_accounted.set(true);
        let object = source.to_string();
        let note = Note { fate, object, setting: setting.into(), why: why.to_string() };
        self.0.borrow_mut().push(note);
    }

    pub fn converted(&self, source: &Source, setting: &str) {
        self.add_for(Fate::Converted, source, setting, "");
    }

    /// Converts one object. If that fails, the error replaces the object's notes, and the rest goes
    /// on. The error must start with the object.
    pub fn attempt<T>(
        &self,
        source: &Source,
        convert: impl FnOnce() -> anyhow::Result<T>,
    ) -> Option<T> {
        let before = self.0.borrow().len();
        convert()
            .inspect_err(|error| {
                self.0.borrow_mut().truncate(before);
                let error = format!("{error:#}");
                let why = error.strip_prefix(&format!("{source}: ")).unwrap_or(&error);
                self.add(Fate::Skipped, source, why);
            })
            .ok()
    }

    pub fn has_lost(&self) -> bool {
        self.0.borrow().iter().any(|note| note.fate.is_lost())
    }

    /// An object has one line for all that was converted. Any other note has one line for all the
    /// objects that it is true of.
    pub fn lines(&self) -> Vec<String> {
        let notes = self.0.borrow();
        let remarked: BTreeSet<_> = notes
            .iter()
            .filter(|note| note.fate == Fate::Unnecessary || note.fate.is_lost())
            .map(|note| (&note.object, &note.setting))
            .collect();
        let read: BTreeSet<_> = notes
            .iter()
            .filter(|note| note.fate != Fate::Irrelevant)
            .flat_map(|note| [(&note.object, ""), (&note.object, &note.setting)])
            .collect();
        let mut groups = BTreeMap::<_, (usize, BTreeSet<&str>)>::new();
        for (place, note @ Note { fate, object, setting, why }) in notes.iter().enumerate() {
            let (key, member) = match note.fate {
                Fate::Converted if remarked.contains(&(object, setting)) => continue,
                Fate::Irrelevant if read.contains(&(object, setting)) => continue,
                Fate::Converted | Fate::Irrelevant => ((*fate, object, why), setting),
                _ => ((*fate, setting, why), object),
            };
            groups.entry(key).or_insert((place, BTreeSet::new())).1.insert(member);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|(place, _)| (notes[*place].fate, *place));
        groups.into_iter().map(|(place, members)| notes[place].line(members)).collect()
    }
}

impl Note {
    fn line(&self, mut members: BTreeSet<&str>) -> String {
        members.retain(|member| !member.is_empty() && *member != self.object);
        let members = Vec::from_iter(members);
        let (setting, also) = match self.fate {
            Fate::Converted | Fate::Irrelevant => (members.join(", "), String::new()),
            _ if members.is_empty() => (self.setting.clone(), String::new()),
            _ => (self.setting.clone(), format!(" (also {})", members.join("; "))),
        };
        let mut parts = vec![self.fate.word(), &self.object, &setting, &self.why];
        parts.retain(|part| !part.is_empty());
        parts.join(": ") + &also
    }
}
