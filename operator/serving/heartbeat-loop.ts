import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError, getPublicErrorInfo } from '../api/errors.ts';
import type { Traffic } from '../api/internal/protocol.ts';
import type { Controls } from '../api/internal/run.ts';
import { log } from '../common/log.ts';
import { HEARTBEAT_INTERVAL_MS } from '../limits/model-limiter.ts';
import type { RunLimiter } from '../limits/run-limiter.ts';

// Longer than an operator takes to restart.
const OPERATOR_TIMEOUT_MS = 30_000;

/** Keeps a serving pod's limiter supplied with grants. While the operator is away, the last controls stay in effect. */
export class HeartbeatLoop {
  readonly #limiter: RunLimiter;
  readonly #send: (traffic: Traffic) => Promise<Controls>;
  #lastResponseAt = performance.now();
  #timer: NodeJS.Timeout | undefined;
  #timerDueAt = Infinity;
  /** At most one heartbeat is outstanding, because each reports the grants that the previous one returned. */
  #outstanding: Promise<void> | undefined;
  #watchdog: NodeJS.Timeout | undefined;
  #isStopped = false;

  constructor(limiter: RunLimiter, send: (traffic: Traffic) => Promise<Controls>) {
    this.#limiter = limiter;
    this.#send = send;
  }

  /** Resolves when the first controls are in effect. Until then, the limiter has the Models' whole limits. */
  async start(): Promise<void> {
    await this.#exchangeHeartbeat();
    this.#limiter.onDemandChange = () => this.#scheduleHeartbeat();
    this.#watchdog = setInterval(() => this.#checkOperator(), HEARTBEAT_INTERVAL_MS);
    this.#scheduleHeartbeat();
  }

  async #exchangeHeartbeat(): Promise<void> {
    const controls = await this.#send(this.#limiter.getTraffic());
    this.#lastResponseAt = performance.now();
    this.#limiter.setControls(controls);
  }

  #scheduleHeartbeat(): void {
    const dueAt = this.#lastResponseAt + this.#limiter.getHeartbeatIntervalMs();
    if (this.#isStopped || this.#outstanding || dueAt >= this.#timerDueAt) return;
    clearTimeout(this.#timer);
    this.#timerDueAt = dueAt;
    this.#timer = setTimeout(
      () => {
        this.#timerDueAt = Infinity;
        this.#outstanding = this.#exchangeHeartbeat()
          .catch((error: unknown) => {
            log.warn(getPublicErrorInfo(error), 'heartbeat failed');
            return sleep(HEARTBEAT_INTERVAL_MS);
          })
          .finally(() => {
            this.#outstanding = undefined;
            this.#scheduleHeartbeat();
          });
      },
      Math.max(0, dueAt - performance.now()),
    );
  }

  #checkOperator(): void {
    if (performance.now() - this.#lastResponseAt < OPERATOR_TIMEOUT_MS) return;
    const message = `The operator, which grants its limits and budget, has not responded for ${OPERATOR_TIMEOUT_MS / 1000} s. Check the operator's pod.`;
    this.#limiter.rejectUngrantedRequests(new ApwaError('OperatorUnreachable', message));
  }

  /** Closes the limiter, and returns its unused grants in a final heartbeat. */
  async stop(): Promise<void> {
    this.#isStopped = true;
    clearTimeout(this.#timer);
    clearInterval(this.#watchdog);
    this.#limiter.close();
    await this.#outstanding;
    await this.#exchangeHeartbeat();
  }
}
