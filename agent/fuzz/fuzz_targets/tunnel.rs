#![no_main]

use holdfast_fuzz::{tunnel, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("tunnel", &tunnel::seeds()), |input: &[u8]| {
    tunnel::run(input);
});
