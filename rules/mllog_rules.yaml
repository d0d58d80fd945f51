# The rules on one log, for MLPerf's own checker. `harness check` applies these and many more.
#   python -m mlperf_logging.compliance_checker --config "$PWD/mllog_rules.yaml" --log_output /dev/null result_0.txt
- BEGIN:
    CODE: s.update(init=None, ready=False, start=None, stop=False, epoch=1, due='epoch_start', reached=False)

- KEY: {NAME: submission_benchmark, REQ: EXACTLY_ONE, CHECK: "v['value'] == 'fractalbench'"}
- KEY: {NAME: submission_org, REQ: EXACTLY_ONE, CHECK: "v['value']"}
- KEY: {NAME: submission_platform, REQ: EXACTLY_ONE, CHECK: "v['value']"}
- KEY: {NAME: submission_division, REQ: EXACTLY_ONE, CHECK: "v['value'] in ('closed', 'open')"}
- KEY: {NAME: submission_status, REQ: EXACTLY_ONE, CHECK: "v['value'] in ('onprem', 'cloud', 'preview', 'research')"}
- KEY: {NAME: number_of_nodes, REQ: EXACTLY_ONE, CHECK: "int(v['value']) >= 1"}
- KEY: {NAME: accelerators_per_node, REQ: EXACTLY_ONE, CHECK: "int(v['value']) >= 0"}
- KEY: {NAME: seed, REQ: EXACTLY_ONE, CHECK: "int(v['value']) >= 0"}
- KEY: {NAME: global_batch_size, REQ: EXACTLY_ONE, CHECK: "1 <= int(v['value']) <= 72"}
- KEY: {NAME: train_samples, REQ: EXACTLY_ONE, CHECK: "int(v['value']) == 168"}
- KEY: {NAME: eval_samples, REQ: EXACTLY_ONE, CHECK: "int(v['value']) == 72"}
- KEY: {NAME: target_dice, REQ: EXACTLY_ONE, CHECK: "v['value'] == 0.95"}
- KEY: {NAME: dataset_digest, REQ: EXACTLY_ONE}
- KEY: {NAME: weights_digest, REQ: EXACTLY_ONE}
- KEY: {NAME: cache_clear, REQ: AT_LEAST_ONE, CHECK: "v['value'] is True"}

- KEY:
    NAME: init_start
    REQ: AT_LEAST_ONE
    CHECK: not s['ready']
    POST: s['init'] = s['init'] or ll.timestamp
- KEY:
    NAME: init_stop
    REQ: EXACTLY_ONE
    CHECK: s['init'] and not s['start']
    POST: s['ready'] = True
- KEY:
    NAME: run_start
    REQ: EXACTLY_ONE
    CHECK: s['ready'] and not s['start'] and ll.timestamp - s['init'] <= 30 * 60 * 1000
    POST: s['start'] = ll.timestamp

# A run that was continued goes back to the epoch of its checkpoint.
- KEY:
    NAME: segment_start
    CHECK: s['start'] and not s['stop']
    POST: |
      epoch = (v['metadata']['checkpoint'] or {'epoch': 1})['epoch']
      s.update(due='epoch_start', reached=s['reached'] and epoch > s['validated'], epoch=epoch)

- KEY:
    NAME: epoch_start
    REQ: AT_LEAST_ONE
    CHECK:
      - &due (ll.key, v['metadata']['epoch_num']) == (s['due'], s['epoch'])
      - &timed s['start'] and not s['stop']
      - not s['reached']
    POST: s['due'] = 'epoch_stop'
- KEY: {NAME: epoch_stop, REQ: AT_LEAST_ONE, CHECK: [*due, *timed], POST: "s['due'] = 'eval_start'"}
- KEY: {NAME: eval_start, REQ: AT_LEAST_ONE, CHECK: [*due, *timed], POST: "s['due'] = 'eval_accuracy'"}
- KEY:
    NAME: eval_accuracy
    REQ: AT_LEAST_ONE
    CHECK: [*due, *timed, "type(v['value']) in (int, float) and 0 <= v['value'] <= 1"]
    POST: s.update(due='eval_stop', validated=s['epoch'], reached=v['value'] >= 0.95)
- KEY: {NAME: eval_stop, REQ: AT_LEAST_ONE, CHECK: [*due, *timed], POST: "s.update(due='epoch_start', epoch=s['epoch'] + 1)"}

- KEY:
    NAME: run_stop
    REQ: EXACTLY_ONE
    CHECK:
      - *timed
      - ll.timestamp > s['start']
      - v['metadata']['status'] == ('success' if s['reached'] else 'aborted')
    POST: s['stop'] = True
