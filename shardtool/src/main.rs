use std::process::ExitCode;

fn main() -> ExitCode {
    let _ = log::set_logger(&shardtool::Warnings).map(|()| log::set_max_level(log::LevelFilter::Warn));
    let program = std::env::current_exe().map_or_else(|_| "shardtool".into(), Into::into);
    ExitCode::from(shardtool::run(vec![program], std::env::args_os().skip(1).collect()))
}
