//! Finding and running the programs that the lab needs.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Holdfast's programs of this build, then `PATH`, then what `make tools` has fetched.
pub fn search_path() -> Vec<PathBuf> {
    let this = env::current_exe().unwrap();
    let built = this.ancestors().skip(1).find(|dir| !dir.ends_with("deps")).unwrap().to_owned();
    let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    let fetched =
        env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("holdfast/tools/bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/sbin", "/usr/lib/frr", "/usr/lib/cni"].map(PathBuf::from);
    [built].into_iter().chain(env::split_paths(&path)).chain(system).chain([fetched]).collect()
}

pub fn find(program: &str) -> PathBuf {
    let found = search_path().into_iter().map(|dir| dir.join(program)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{program} is missing: run `make tools build`"))
}

pub fn command(program: &str) -> Command {
    let mut command = Command::new(find(program));
    command.env("PATH", env::join_paths(search_path()).unwrap());
    // These spend much of their start in collecting garbage, and every scenario starts them.
    if ["kube-apiserver", "kubectl", "etcd"].contains(&program) {
        command.env("GOGC", "400");
    }
    command
}

/// The folder of another project's programs that a variable names, or everything that is missing.
/// `contents` has each file that the folder must hold, and where it comes from.
pub fn folder_of(
    variable: &str,
    programs: &str,
    contents: &[(&str, &str)],
) -> Result<PathBuf, String> {
    let Some(dir) = env::var_os(variable).filter(|dir| !dir.is_empty()) else {
        return Err(format!(
            "set {variable} to a folder with {programs}: see docs/dev/contributing.md"
        ));
    };
    let dir =
        std::fs::canonicalize(&dir).map_err(|error| format!("{variable} is {dir:?}: {error}"))?;
    let mut missing = Vec::new();
    for (file, origin) in contents {
        if !dir.join(file).exists() {
            missing.push(format!("{} is missing: it is {origin}", dir.join(file).display()));
        }
    }
    if missing.is_empty() { Ok(dir) } else { Err(missing.join("\n")) }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub errors: String,
}

pub fn attempt(command: &mut Command, input: impl AsRef<[u8]>) -> Outcome {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut stdin = child.stdin.take().unwrap();
    let input = input.as_ref();
    let output = std::thread::scope(|scope| {
        // A program may end without reading its input.
        scope.spawn(move || drop(stdin.write_all(input)));
        child.wait_with_output().unwrap()
    });
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), out: text(&output.stdout), errors: text(&output.stderr) }
}

#[track_caller]
pub fn feed(command: &mut Command, input: &str) -> String {
    let Outcome { code, out, errors } = attempt(command, input);
    let arguments: Vec<_> = command.get_args().collect();
    assert!(
        code == Some(0),
        "{:?} {arguments:?} ended with {code:?}:\n{errors}{out}",
        command.get_program()
    );
    out
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    feed(command, "")
}

/// Writes a file of the lab's, and returns its path.
pub fn write(name: &str, content: impl AsRef<[u8]>) -> String {
    let path = Path::new(crate::lab::sandbox::WORK).join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap();
    path.display().to_string()
}
