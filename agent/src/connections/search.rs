//! Where a node sends a packet whose flow it does not know. Draining and spreading both use this.
//!
//! Clients send to the *entry*. Each flow has an *owner*, where it would begin today: the entry
//! itself, or with `spread` the node that its hash chooses. A flow that began under an earlier plan
//! is elsewhere, so the owner sends the packet along the other nodes in their order. A node tells
//! how far a packet has come by its sender alone, so nothing is added to the packet.

/// All nodes are given by their names.
pub struct Search<'a> {
    pub node: &'a str,
    pub entry: &'a str,
    /// The nodes that clients may send to while the address moves. The entry is one of them.
    pub fronts: Vec<&'a str>,
    /// The nodes that may have flows.
    pub order: Vec<&'a str>,
}

impl<'a> Search<'a> {
    fn place(&self, node: &str) -> Option<usize> {
        self.order.iter().position(|other| *other == node)
    }

    /// The nodes after this one. A node that has just left the order may still get packets from
    /// those that have not heard.
    fn onwards(&self, sender: &str) -> &[&'a str] {
        &self.order
            [self.place(self.node).or_else(|| self.place(sender)).map_or(0, |place| place + 1)..]
    }

    /// The next node for a packet that cannot begin a flow. There is none if every node has seen it.
    pub fn later(&self, owner: &'a str, sender: Option<&'a str>) -> Option<&'a str> {
        if self.node != self.entry && sender.is_none() {
            Some(self.entry)
        } else if self.node == self.entry && self.node != owner && sender != Some(owner) {
            Some(owner)
        } else {
            let nodes = match sender {
                Some(sender) if self.node != self.entry && sender != self.entry => {
                    self.onwards(sender)
                }
                _ => &self.order,
            };
            nodes
                .iter()
                .copied()
                .find(|node| ![self.node, self.entry].contains(node) && Some(*node) != sender)
        }
    }

    /// The next node for a packet that is sure to begin a flow. There is none if that begins here.
    /// `has_pods` says that this node can take a flow that the sender's table has given it.
    pub fn first(
        &self,
        owner: &'a str,
        sender: Option<&'a str>,
        has_pods: bool,
    ) -> Option<&'a str> {
        let stays = self.node == owner || (sender.is_some() && (has_pods || sender == Some(owner)));
        (!stays).then_some(owner)
    }

    /// The same for a packet that may belong to a UDP flow or a client that another node has. It
    /// makes a lap of the others, and begins a flow only when the last of them returns it to the owner.
    ///
    /// A mistake here would give a flow a new pod for good, so the lap does not depend on which of the
    /// fronts is the entry.
    pub fn lap(&self, owner: &'a str, sender: Option<&'a str>, has_pods: bool) -> Option<&'a str> {
        let is_other = |node: &&str| *node != owner;
        let last = self.order.iter().copied().rfind(is_other);
        let next = |nodes: &[&'a str]| {
            let unseen = nodes
                .iter()
                .copied()
                .filter(is_other)
                .find(|node| *node != self.node && Some(*node) != sender);
            unseen.or((self.node != owner).then_some(owner))
        };
        let Some(sender) = sender else {
            // The owner would take a packet from the last node for one that has made its lap.
            return if self.node == owner || last == Some(self.node) {
                next(&self.order)
            } else {
                Some(owner)
            };
        };
        let is_front = self.fronts.contains(&sender) || self.place(sender).is_none();
        if self.node == owner {
            return if is_front && Some(sender) != last { next(&self.order) } else { None };
        }
        // The sender's table may make this node the owner.
        let is_backwards =
            self.place(sender).is_none_or(|place| Some(place) > self.place(self.node));
        match (is_backwards && sender != owner, is_front) {
            (true, true) => next(&self.order),
            (true, false) if has_pods && Some(sender) == last => None,
            _ => next(self.onwards(sender)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];

    /// The nodes that a packet visits which no node knows. `a` is the entry.
    fn journey<'a>(
        start: &'a str,
        order: &[&'a str],
        next: impl Fn(&Search<'a>, Option<&'a str>) -> Option<&'a str>,
    ) -> String {
        let mut visited = String::new();
        let mut sender = None;
        let mut at = Some(start);
        while let Some(node) = at.filter(|_| visited.len() < 20) {
            visited += node;
            at = next(
                &Search { node, entry: "a", fronts: vec!["a", start], order: order.into() },
                sender.replace(node),
            );
        }
        visited
    }

    #[test]
    fn a_packet_goes_to_its_owner_and_then_to_every_other_node() {
        for (start, owner, order, later, lap, first) in [
            ("a", "a", &[][..], "a", "a", "a"),
            ("a", "a", &["b"], "ab", "aba", "a"),
            ("a", "a", &["d", "b"], "adb", "adba", "a"),
            ("a", "b", &["b"], "ab", "ab", "ab"),
            ("a", "b", &["b", "c"], "abc", "abcb", "ab"),
            ("a", "c", &["b", "c", "d"], "acbd", "acbdc", "ac"),
            ("a", "d", &["b", "c", "d"], "adbcd", "adbcd", "ad"),
            // The client still sends to a former holder.
            ("b", "a", &["b", "c"], "bacb", "baca", "ba"),
        ] {
            assert_eq!(journey(start, order, |search, sender| search.later(owner, sender)), later);
            assert_eq!(
                journey(start, order, |search, sender| search.lap(owner, sender, true)),
                lap
            );
            assert_eq!(
                journey(start, order, |search, sender| search.first(owner, sender, true)),
                first
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_packet_loops_and_no_node_is_missed_and_tcp_needs_no_agreement_on_the_owner(
            order in Just(NODES[1..].to_vec()).prop_shuffle(),
            owners in prop::array::uniform5(0..5_usize),
            start in 0..5_usize,
        ) {
            let owner = |search: &Search| NODES[owners[NODES.iter().position(|node| *node == search.node).unwrap()]];
            let later = journey(NODES[start], &order, |search, sender| search.later(owner(search), sender));
            prop_assert!(later.len() <= 7 && NODES.iter().all(|node| later.contains(node)), "{later}");
            let owner = NODES[owners[0]];
            let mut all = order.clone();
            all.insert(owners[1], "a");
            let lap = journey(NODES[start], &all, |search, sender| search.lap(owner, sender, true));
            prop_assert!(lap.len() <= 7 && lap.ends_with(owner) && NODES.iter().all(|node| lap.contains(node)), "{lap}");
        }
    }
}
