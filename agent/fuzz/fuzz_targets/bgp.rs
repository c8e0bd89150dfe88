#![no_main]

use holdfast_fuzz::{bgp, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("bgp", &bgp::seeds()), |input: &[u8]| {
    bgp::run(input);
});
