#![no_main]

use holdfast_fuzz::{bfd, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("bfd", &bfd::seeds()), |input: &[u8]| {
    bfd::run(input);
});
