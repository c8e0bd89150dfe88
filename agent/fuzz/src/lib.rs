//! The bodies of the fuzz targets. Each module has `run`, which takes one input, and `seeds`.
//!
//! This file is also a test program of the agent. So `make lint` checks the targets, and
//! `make test` runs them on their seeds, with no second build of the dependencies.

pub mod bfd;
pub mod bgp;
pub mod dhcp;
pub mod frames;
pub mod replication;
pub mod tunnel;

use std::fs;
use std::path::Path;

/// Puts the seeds where cargo-fuzz keeps the target's corpus.
#[allow(clippy::disallowed_methods)]
pub fn write_seeds(target: &str, seeds: &[Vec<u8>]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&folder).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Splits an input into steps. Each has a byte that says what to do, a length, and that many bytes.
fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[control, length], rest) = input.split_first_chunk()?;
        let (bytes, rest) = rest.split_at(rest.len().min(length.into()));
        input = rest;
        Some((control, bytes))
    })
}

fn step(control: u8, bytes: &[u8]) -> Vec<u8> {
    [&[control, bytes.len().try_into().unwrap()], bytes].concat()
}

/// `run` returns whether the input has got past the parser, and a seed that does not is of no use.
#[test]
fn every_seed_gets_past_its_parser() {
    fn check(target: &str, run: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>) {
        assert!(!seeds.is_empty() && !run(&[]), "{target}");
        for seed in seeds {
            assert!(run(&seed), "{target}: {seed:02x?}");
        }
    }
    check("bfd", bfd::run, bfd::seeds());
    check("bgp", bgp::run, bgp::seeds());
    check("dhcp", dhcp::run, dhcp::seeds());
    check("frames", frames::run, frames::seeds());
    check("replication", replication::run, replication::seeds());
    check("tunnel", tunnel::run, tunnel::seeds());
}
