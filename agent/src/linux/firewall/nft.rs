//! The few nftables objects that Holdfast uses.

use std::ops::RangeInclusive;
use std::time::Duration;

use holdfast_crds::{Address, Family};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, Hook, HookNumber, ListAttribute, NfTablesMessage,
    RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute, SetElementFlags, SetElementList,
    SetElementMessage, SetFlags, SetMessage, TableAttribute, TableMessage,
};
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};

use super::rule::{Rule, value};
use crate::linux::netfilter::Message;

/// One message's elements must fit an attribute, whose length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 1000;

pub fn list_rules(family: i32, table: &str) -> Message {
    let attributes = vec![RuleAttribute::Table(table.into())];
    Message::new(family, NLM_F_DUMP, NfTablesMessage::GetRule(RuleMessage { attributes }))
}

/// The parts of a set's key: the type by which `nft list` shows each, and its length in the key.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Address(Family),
    Protocol,
    Port,
    Link,
    Mac,
    Mark,
}

impl Part {
    fn layout(self) -> (u32, u32) {
        match self {
            Self::Address(Family::IPv4) => (7, 4),
            Self::Address(Family::IPv6) => (8, 16),
            Self::Protocol => (12, 4),
            Self::Port => (13, 4),
            Self::Link => (20, 4),
            Self::Mark => (19, 4),
            Self::Mac => (9, 6),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Table {
    pub family: i32,
    pub name: &'static str,
}

impl Table {
    pub fn create(self) -> Message {
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewTable(self.named()))
    }

    /// Deleting a table that does not exist would fail the batch, so it is created first.
    pub fn remove(self) -> [Message; 2] {
        [self.create(), Message::new(self.family, 0, NfTablesMessage::DeleteTable(self.named()))]
    }

    /// It fails if there is no such table.
    pub fn look_up(self) -> Message {
        Message::new(self.family, 0, NfTablesMessage::GetTable(self.named()))
    }

    fn named(self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.into())] }
    }

    /// `hook` is the chain's type, its hook and its priority.
    pub fn chain(self, name: &str, hook: Option<(&str, i32, i32)>) -> Message {
        let mut attributes =
            vec![ChainAttribute::Table(self.name.into()), ChainAttribute::Name(name.into())];
        if let Some((kind, hook, priority)) = hook {
            attributes.push(ChainAttribute::Hook(vec![
                Hook::Number(HookNumber::Other(hook as u32)),
                Hook::Priority(priority as u32),
            ]));
            attributes.push(ChainAttribute::Type(kind.into()));
        }
        Message::new(
            self.family,
            NLM_F_CREATE,
            NfTablesMessage::NewChain(ChainMessage { attributes }),
        )
    }

    pub fn rule(self, chain: &str, rule: Rule) -> Message {
        let expressions =
            RuleAttribute::Expressions(rule.expressions.into_iter().map(Into::into).collect());
        let attributes = vec![
            RuleAttribute::Table(self.name.into()),
            RuleAttribute::Chain(chain.into()),
            expressions,
        ];
        Message::new(
            self.family,
            NLM_F_CREATE | NLM_F_APPEND,
            NfTablesMessage::NewRule(RuleMessage { attributes }),
        )
    }

    pub fn flush_chain(self, chain: &str) -> Message {
        let attributes =
            vec![RuleAttribute::Table(self.name.into()), RuleAttribute::Chain(chain.into())];
        Message::new(self.family, 0, NfTablesMessage::DeleteRule(RuleMessage { attributes }))
    }

    pub fn flush_rules(self) -> Message {
        let attributes = vec![RuleAttribute::Table(self.name.into())];
        Message::new(self.family, 0, NfTablesMessage::DeleteRule(RuleMessage { attributes }))
    }

    pub fn list_sets(self) -> Message {
        let attributes = vec![SetAttribute::Table(self.name.into())];
        Message::new(self.family, NLM_F_DUMP, NfTablesMessage::GetSet(SetMessage { attributes }))
    }

    /// The kernel lists the chains of all of the family's tables.
    pub fn list_chains(self) -> Message {
        Message::new(
            self.family,
            NLM_F_DUMP,
            NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() }),
        )
    }

    pub fn remove_chain(self, chain: &str) -> Message {
        let attributes =
            vec![ChainAttribute::Table(self.name.into()), ChainAttribute::Name(chain.into())];
        Message::new(self.family, 0, NfTablesMessage::DeleteChain(ChainMessage { attributes }))
    }

    pub fn remove_set(self, set: &str) -> Message {
        let attributes =
            vec![SetAttribute::Table(self.name.into()), SetAttribute::Name(set.into())];
        Message::new(self.family, 0, NfTablesMessage::DeleteSet(SetMessage { attributes }))
    }

    pub fn list_rules(self) -> Message {
        list_rules(self.family, self.name)
    }

    pub fn list_chain(self, chain: &str) -> Message {
        let attributes =
            vec![RuleAttribute::Table(self.name.into()), RuleAttribute::Chain(chain.into())];
        Message::new(self.family, NLM_F_DUMP, NfTablesMessage::GetRule(RuleMessage { attributes }))
    }

    pub fn set(self, name: &str, id: u32, key: &[Part]) -> Message {
        self.set_with(name, id, key, Vec::new())
    }

    /// A set whose elements last only for `lifetime`.
    pub fn timed_set(self, name: &str, id: u32, key: &[Part], lifetime: Duration) -> Message {
        self.set_with(
            name,
            id,
            key,
            vec![
                SetAttribute::Flags(SetFlags::Timeout),
                SetAttribute::Timeout(lifetime.as_millis() as u64),
            ],
        )
    }

    /// A set that the rules fill. Its elements last only for `lifetime`.
    pub fn filled_set(self, name: &str, id: u32, key: &[Part], lifetime: Duration) -> Message {
        let flags = SetAttribute::Flags(SetFlags::Timeout | SetFlags::Eval);
        let timeout = SetAttribute::Timeout(lifetime.as_millis() as u64);
        self.set_with(name, id, key, vec![flags, timeout])
    }

    /// A map whose values are of this kind, or else verdicts.
    pub fn map(self, name: &str, id: u32, key: &[Part], value: Option<Part>) -> Message {
        let (kind, length) = value.map_or((libc::NFT_DATA_VERDICT, 0), Part::layout);
        let attributes = vec![
            SetAttribute::Flags(SetFlags::Map),
            SetAttribute::DataType(kind),
            SetAttribute::DataLen(length),
        ];
        self.set_with(name, id, key, attributes)
    }

    /// Adds keys to a set, or keys with their values to a map.
    pub fn insert(
        self,
        set: &str,
        elements: &[(&Vec<u8>, &Option<DataAttribute>)],
    ) -> Vec<Message> {
        let element = |(key, data): &(&Vec<u8>, &Option<DataAttribute>)| {
            let mut attributes = vec![SetElementAttribute::Key(value(key))];
            attributes.extend((*data).clone().map(SetElementAttribute::Data));
            ListAttribute::Element(attributes)
        };
        let chunks = elements.chunks(ELEMENTS_PER_MESSAGE / 2);
        chunks.map(|chunk| self.add_elements(set, chunk.iter().map(element).collect())).collect()
    }

    fn add_elements(self, set: &str, elements: Vec<ListAttribute<SetElementAttribute>>) -> Message {
        let mut message = self.keys_of(set, &[]);
        message.attributes.push(SetElementList::Elements(elements));
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewSetElement(message))
    }

    /// A set of addresses, with its ranges. They must not touch.
    pub fn range_set(
        self,
        name: &str,
        id: u32,
        family: Family,
        ranges: &[RangeInclusive<u128>],
    ) -> Vec<Message> {
        let key = |number| {
            SetElementAttribute::Key(value(&Address::from_number(family, number).octets()))
        };
        let last = u128::MAX >> (128 - family.bits());
        let mut messages = vec![self.set_with(
            name,
            id,
            &[Part::Address(family)],
            vec![SetAttribute::Flags(SetFlags::Interval)],
        )];
        for ranges in ranges.chunks(ELEMENTS_PER_MESSAGE / 2) {
            let mut elements = Vec::new();
            for range in ranges {
                elements.push(ListAttribute::Element(vec![key(*range.start())]));
                if *range.end() < last {
                    elements.push(ListAttribute::Element(vec![
                        key(range.end() + 1),
                        SetElementAttribute::Flags(SetElementFlags::IntervalEnd),
                    ]));
                }
            }
            messages.push(self.add_elements(name, elements));
        }
        messages
    }

    /// The family of a table that is not `inet`.
    pub fn ip_family(self) -> Family {
        if self.family == libc::NFPROTO_IPV4 { Family::IPv4 } else { Family::IPv6 }
    }

    fn set_with(
        self,
        name: &str,
        id: u32,
        key: &[Part],
        mut attributes: Vec<SetAttribute>,
    ) -> Message {
        // The type of a concatenation has six bits for the type of each part.
        let kind = key.iter().fold(0, |kind, part| kind << 6 | part.layout().0);
        let length = match key {
            [only] => only.layout().1,
            _ => key.iter().map(|part| part.layout().1.next_multiple_of(4)).sum(),
        };
        attributes.extend([
            SetAttribute::Table(self.name.into()),
            SetAttribute::Name(name.into()),
            SetAttribute::KeyType(kind),
            SetAttribute::KeyLen(length),
            SetAttribute::Id(id),
        ]);
        Message::new(self.family, NLM_F_CREATE, NfTablesMessage::NewSet(SetMessage { attributes }))
    }

    fn keys_of(self, set: &str, keys: &[Vec<u8>]) -> SetElementMessage {
        let mut attributes =
            vec![SetElementList::Table(self.name.into()), SetElementList::Set(set.into())];
        if !keys.is_empty() {
            let element =
                |key: &Vec<u8>| ListAttribute::Element(vec![SetElementAttribute::Key(value(key))]);
            attributes.push(SetElementList::Elements(keys.iter().map(element).collect()));
        }
        SetElementMessage { attributes }
    }

    /// It fails if the set lacks the key.
    pub fn lookup(self, set: &str, key: &[u8]) -> Message {
        Message::new(
            self.family,
            0,
            NfTablesMessage::GetSetElement(self.keys_of(set, &[key.into()])),
        )
    }

    pub fn list_elements(self, set: &str) -> Message {
        Message::new(
            self.family,
            NLM_F_DUMP,
            NfTablesMessage::GetSetElement(self.keys_of(set, &[])),
        )
    }

    pub fn flush(self, set: &str) -> Message {
        Message::new(self.family, 0, NfTablesMessage::DeleteSetElement(self.keys_of(set, &[])))
    }

    /// Adds the keys to the set, or else removes them.
    pub fn elements(self, set: &str, add: bool, keys: &[Vec<u8>]) -> impl Iterator<Item = Message> {
        keys.chunks(ELEMENTS_PER_MESSAGE).map(move |keys| {
            if add {
                Message::new(
                    self.family,
                    NLM_F_CREATE,
                    NfTablesMessage::NewSetElement(self.keys_of(set, keys)),
                )
            } else {
                Message::new(
                    self.family,
                    0,
                    NfTablesMessage::DeleteSetElement(self.keys_of(set, keys)),
                )
            }
        })
    }
}
