import { type Context, createContext, Script } from 'node:vm';

const BASE_TIMEOUT_MS = 25;
const CHARACTERS_PER_MS = 5000;

/** A regular expression exceeded its CPU time or its backtracking stack. */
export class MatchTimeoutError extends Error {}

const script = new Script('callback()');
let context: Context | undefined;

/** Runs a synchronous `callback` that can backtrack on `inputLength` characters. Only `node:vm` can interrupt a match. */
export function runWithTimeout<T>(callback: () => T, inputLength: number): T {
  const timeout = BASE_TIMEOUT_MS + Math.ceil(inputLength / CHARACTERS_PER_MS);
  const startUsage = process.threadCpuUsage();
  context ??= createContext();
  for (let attempt = 1; ; attempt++) {
    context.callback = callback;
    try {
      return script.runInContext(context, { timeout }) as T;
    } catch (error) {
      if (error instanceof RangeError) throw new MatchTimeoutError();
      if ((error as NodeJS.ErrnoException).code !== 'ERR_SCRIPT_EXECUTION_TIMEOUT') throw error;
    } finally {
      context.callback = undefined;
    }
    // The timeout counts wall time. One garbage collection or a throttled CPU must not fail a valid value.
    const { user, system } = process.threadCpuUsage(startUsage);
    if (attempt > 1 && (user + system) / 1000 >= timeout) throw new MatchTimeoutError();
  }
}
