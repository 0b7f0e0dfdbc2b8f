fn main() -> std::process::ExitCode {
    guard_userspace::cli::main()
}
