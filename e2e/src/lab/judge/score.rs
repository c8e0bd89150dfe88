//! Counting what became of requests. No request is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use crate::lab::net::Owners;
use crate::lab::traffic::{Answer, SLOW};

#[derive(Clone)]
pub enum End {
    Unanswered,
    /// The connection was accepted, and then reset or left without an answer.
    Broken,
    Answered {
        answer: Answer,
        after: Duration,
    },
}

#[derive(Clone)]
pub struct Request {
    pub sent: Instant,
    /// The number of the request's UDP flow, if that is one of those that last for as long as the
    /// traffic.
    pub lasting_flow: Option<usize>,
    pub end: End,
}

impl Request {
    pub fn answered_at(&self) -> Option<Instant> {
        match self.end {
            End::Answered { after, .. } => Some(self.sent + after),
            End::Unanswered | End::Broken => None,
        }
    }
}

/// What became of the requests to one address. A request counts as at most one of failed,
/// misdirected and slow.
#[derive(Debug, Default, PartialEq)]
pub struct Score {
    pub address: String,
    pub sent: usize,
    /// The requests that got no answer.
    pub failed: usize,
    /// The failed requests whose connection had been accepted.
    pub broken: usize,
    /// The requests that got a wrong answer, such as one from another Service's pod.
    pub misdirected: usize,
    /// The requests whose answer took [`SLOW`] or longer.
    pub slow: usize,
    /// The longest time from a request that was not answered in time to the next one that was.
    pub outage: Duration,
    /// The time from the first failed, misdirected or slow request to the last.
    pub trouble: Duration,
    /// When that last one was sent.
    pub last_bad: Option<Instant>,
    /// The nodes at which new flows entered the cluster, in turn. A slow request is left out,
    /// because its SYN may have been sent again.
    pub nodes: Vec<String>,
    /// The names that the servers answered with.
    pub pods: BTreeSet<String>,
    /// How often a lasting flow has gone to another pod.
    pub pod_changes: usize,
}

impl Score {
    pub(super) fn of(
        address: String,
        requests: &[Request],
        is_right: &dyn Fn(&Answer) -> bool,
        owners: &Owners,
    ) -> Self {
        let mut score = Self { address, sent: requests.len(), ..Self::default() };
        let mut dark_since = None;
        let mut first_bad = None;
        let mut pods_of_flows = BTreeMap::new();
        for request in requests {
            if let Some(since) = dark_since {
                score.outage = score.outage.max(request.sent - since);
            }
            if let End::Answered { answer, .. } = &request.end {
                score.pods.insert(answer.node.clone());
                if let Some(flow) = request.lasting_flow
                    && pods_of_flows
                        .insert(flow, &answer.node)
                        .is_some_and(|old| *old != answer.node)
                {
                    score.pod_changes += 1;
                }
            }
            match &request.end {
                End::Unanswered => score.failed += 1,
                End::Broken => {
                    score.failed += 1;
                    score.broken += 1;
                }
                End::Answered { answer, .. } if !is_right(answer) => score.misdirected += 1,
                End::Answered { after, .. } if *after >= SLOW => score.slow += 1,
                End::Answered { answer, .. } => {
                    if request.lasting_flow.is_none() {
                        score.nodes.push(answer.entry_among(owners));
                    }
                    dark_since = None;
                    continue;
                }
            }
            dark_since.get_or_insert(request.sent);
            score.last_bad = Some(request.sent);
            score.trouble = request.sent - *first_bad.get_or_insert(request.sent);
        }
        score.nodes.dedup();
        score
    }

    /// The requests that a client would complain of.
    pub fn bad(&self) -> usize {
        self.failed + self.misdirected + self.slow
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, sent, failed, slow, misdirected, outage, trouble, .. } = self;
        write!(
            f,
            "Of {sent} requests to {address}, {failed} failed, {slow} were slow and {misdirected} were misdirected."
        )?;
        if self.bad() > 0 {
            write!(f, " That went on for {trouble:.1?}, and the longest outage was {outage:.0?}.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::wait::millis;

    /// Each word is a request, 10 ms after the last. `-` has no answer and `!` is broken. In any
    /// other word the digits are the node of entry and the pod, `x` is a wrong pod, `s` makes it
    /// slow, and `l` puts it on a lasting flow.
    fn score(words: &str) -> Score {
        let start = Instant::now();
        let mut requests = Vec::new();
        for (place, word) in words.split(' ').enumerate() {
            let end = match word {
                "-" => End::Unanswered,
                "!" => End::Broken,
                _ => End::Answered {
                    answer: Answer {
                        node: format!("n{}", &word[1..2]),
                        client: format!("192.0.2.{}", &word[..1]),
                    },
                    after: if word.ends_with('s') { SLOW } else { millis(1) },
                },
            };
            requests.push(Request {
                sent: start + millis(10 * place as u64),
                lasting_flow: word.ends_with('l').then_some(0),
                end,
            });
        }
        let owners =
            [1, 2].map(|number| (format!("192.0.2.{number}"), format!("n{number}"))).into();
        Score::of(String::new(), &requests, &|answer| answer.node != "nx", &owners)
    }

    #[test]
    fn every_bad_request_counts_wherever_it_falls() {
        // Failed, broken, slow and misdirected requests, and then the outage and the trouble in
        // milliseconds.
        for (words, counts, times) in [
            ("11 12 13", [0, 0, 0, 0], [0, 0]),
            ("- 11 11", [1, 0, 0, 0], [10, 0]),
            ("11 - - -", [3, 0, 0, 0], [20, 20]),
            ("11 ! - 22 - 22", [3, 1, 0, 0], [20, 30]),
            ("11 12s 1x 11", [0, 0, 1, 1], [20, 10]),
        ] {
            let score = score(words);
            assert_eq!(
                [score.failed, score.broken, score.slow, score.misdirected],
                counts,
                "{words}"
            );
            assert_eq!([score.outage, score.trouble], times.map(millis), "{words}");
            assert_eq!(score.bad(), counts[0] + counts[2] + counts[3], "{words}");
        }
    }

    #[test]
    fn a_request_enters_at_the_node_whose_address_the_pod_sees_or_else_at_the_pods_own() {
        assert_eq!(score("11 13 12 23 21 12").nodes, ["n1", "n2", "n1"]);
        assert_eq!(score("93 92").nodes, ["n3", "n2"]);
    }

    #[test]
    fn only_a_lasting_flow_can_change_its_pod() {
        assert_eq!(score("11l 12 11l 13").pod_changes, 0);
        assert_eq!(score("11l - 22l 22l 23l").pod_changes, 2);
    }
}
