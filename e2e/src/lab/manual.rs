//! The commands and manifests of the manual, and the commands in messages, for tests to run as they
//! are written.

use crate::lab::tools;

fn page(path: &str) -> String {
    std::fs::read_to_string(tools::repository().join(path)).unwrap()
}

#[track_caller]
fn fenced(text: &str, language: &str) -> Vec<String> {
    let start = format!("```{language}\n");
    let blocks: Vec<_> = text
        .split(&start)
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect();
    assert!(!blocks.is_empty(), "there is no example in {language}");
    blocks
}

#[track_caller]
pub fn blocks(path: &str, language: &str) -> Vec<String> {
    fenced(&page(path), language)
}

/// The page's blocks in this language, from the section whose heading begins with `heading`.
#[track_caller]
pub fn blocks_under(path: &str, heading: &str, language: &str) -> Vec<String> {
    fenced(
        page(path).split("\n## ").find(|section| section.starts_with(heading)).unwrap(),
        language,
    )
}

/// The last command that a message quotes.
#[track_caller]
pub fn cure(message: &str) -> &str {
    message.rsplit('`').nth(1).unwrap_or_else(|| panic!("there is no command in: {message}"))
}
