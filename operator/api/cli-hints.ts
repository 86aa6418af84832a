import type { ErrorInfo } from './errors.ts';

/** The namespace or local state directory of an object, which determines the flags in a suggested command. */
export type CliTarget = { namespace?: string } | { state: string };

export function formatJobCommand(verb: string, job: string, target: CliTarget): string {
  return `apwa job ${verb} ${job} ${'state' in target ? `--state ${target.state}` : `-n ${target.namespace}`}`;
}

/** Appends the command that shows the details of a failed run. */
export function addFailureHint(
  errorInfo: ErrorInfo,
  run: { job: string; task?: object },
  target: CliTarget,
): ErrorInfo {
  return {
    reason: errorInfo.reason,
    message: `${errorInfo.message} See: ${formatJobCommand(run.task ? 'logs' : 'errors', run.job, target)}`,
  };
}

export function formatPlanHint(job: string, plan: string, target: CliTarget): string {
  const approveHint =
    'state' in target
      ? `run again with --approve ${plan}`
      : `"${formatJobCommand('approve', `${job} ${plan}`, target)}"`;
  return `Read it with "${formatJobCommand('plan', job, target)}", then ${approveHint}.`;
}

export function formatPromotionHint(graph: string, id: string, target: CliTarget): string {
  const approveHint =
    'state' in target ? `apwa serve --approve ${id}` : `apwa graph approve ${graph} ${id} -n ${target.namespace}`;
  return `To serve it: ${approveHint}`;
}
