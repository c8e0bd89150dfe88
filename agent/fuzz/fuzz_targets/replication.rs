#![no_main]

use holdfast_fuzz::{replication, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("replication", &replication::seeds()), |input: &[u8]| {
    replication::run(input);
});
