# What conformance/test and conformance/soak share. They source it at the root of the repository.

unset "${!POLYRAIL_@}"
export PATH=$PATH:/usr/sbin:/sbin
export CARGO_TARGET_DIR=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
export CARGO_INCREMENTAL=0
export MPICC=mpicc.openmpi
# Its linear algebra takes a minute to compile, so it is built only with all features.
workspace=(--workspace --exclude polyrail-cholesky)
# Optimised, as users' programs are, and with assertions on.
profile=(--profile checked)
built=$CARGO_TARGET_DIR/checked
kept=$CARGO_TARGET_DIR/conformance

fail() {
    echo "$*" >&2
    exit 1
}

# confined SECONDS COMMAND...: runs it with a deadline, in a network namespace that has only loopback.
confined() {
    local isolation=(--net) seconds=$1
    shift
    ((EUID == 0)) || isolation+=(--map-root-user)
    timeout --kill-after 10 "$seconds" unshare "${isolation[@]}" sh -c 'ip link set lo up && exec "$@"' - "$@" </dev/null
}

# The bindings do not notice another MPICC. Another profile for them gives them a build of their own.
cargo_with_mpich() {
    MPICC=mpicc.mpich cargo "$1" "${profile[@]}" --package polyrail-cli --no-default-features --features mpi \
        --config profile.checked.package.mpi-sys.opt-level=1 "${@:2}"
}

# build default|all|mpich: builds the command with those features, and names a copy of it in $polyrail.
#
# The first two select the whole workspace and a test, so that they share their dependencies with `cargo test`.
build() {
    case $1 in
    default) cargo build --quiet --locked "${profile[@]}" "${workspace[@]}" --bins --examples ;;
    all) cargo build --quiet --locked "${profile[@]}" --workspace --all-features --bins --test mpi --test run ;;
    mpich) cargo_with_mpich build --quiet --locked --bins --test run ;;
    esac
    polyrail=$kept/polyrail-$1
    install -D "$built/polyrail" "$polyrail"
    case $1 in
    all) [[ $(ldd "$polyrail") == *libmpi.so* ]] || fail "$polyrail lacks Open MPI: run 'cargo clean --profile checked -p mpi-sys'" ;;
    mpich) [[ $(ldd "$polyrail") == *libmpich.so* ]] || fail "$polyrail lacks MPICH: run 'cargo clean --profile checked -p mpi-sys'" ;;
    esac
}

# suite TRANSPORT COMMAND...: runs a conformance command, and shows all but the cases that passed. It fails unless the
# suite ran to its end on that very transport. $suite_seconds is its deadline, and $suite_log keeps all its output.
suite() {
    local transport=$1 log=${suite_log:-$kept/suite.log} began=$SECONDS status=0
    shift
    echo "--- POLYRAIL_TRANSPORT=$transport ${*//$kept\//}"
    POLYRAIL_TRANSPORT=$transport confined "${suite_seconds:-400}" "$@" &>"$log" || status=$?
    grep --invert-match --extended-regexp '^(ok |--[0-9]+-- )' "$log" || true
    if ((status == 0)) && grep --quiet --fixed-strings "transport: $transport," "$log" &&
        grep --quiet '^[1-9][0-9]* passed, 0 failed' "$log"; then
        echo "--- $((SECONDS - began)) s"
    else
        echo "--- FAILED with status $status; the last case to pass: $(grep '^ok ' "$log" | tail -n 1)"
        return 1
    fi
}
