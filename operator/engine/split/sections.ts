import { RE2JS, RE2JSException } from 're2js';
import { ValidationError } from '../../api/errors.ts';
import type { Heading } from '../../api/v1alpha1/split.ts';

export interface Section {
  text: string;
  /** The current value of each heading, outermost first. */
  headings: (string | null)[];
}

/** RE2 takes linear time, so no pattern can stall the manager pod. */
export function compileHeading({ name, pattern }: Heading): RE2JS {
  try {
    return RE2JS.compile(pattern);
  } catch (error) {
    if (!(error instanceof RE2JSException)) throw error;
    throw new ValidationError(
      'InvalidSteps',
      `the pattern of heading "${name}" is not valid in RE2, which has no lookarounds or backreferences: ${error.message}.`,
    );
  }
}

function matchHeading(pattern: RE2JS, line: string): string | null {
  if (!pattern.test(line)) return null;
  const matcher = pattern.matcher(line);
  matcher.find();
  return (pattern.groupCount() ? matcher.group(1) : null) ?? matcher.group(0);
}

/**
 * Yields sections that concatenate to `text`. Each starts at a line that matches one of `patterns`. A heading that is
 * followed directly by an inner one shares that one's section.
 */
export function* findSections(text: string, patterns: RE2JS[]): Generator<Section> {
  let headings: Section['headings'] = patterns.map(() => null);
  let start = 0;
  let hasBody = false;
  let innermostLevel = -1;
  for (const { 0: line, index } of patterns.length ? text.matchAll(/[^\r\n]+/g) : []) {
    if (!line.trim()) continue;
    const values = patterns.map((pattern) => matchHeading(pattern, line));
    const level = values.findIndex((value) => value !== null);
    if (level < 0) {
      hasBody = true;
      continue;
    }
    if (hasBody || level <= innermostLevel) {
      yield { text: text.slice(start, index), headings };
      start = index;
    }
    headings = [...headings.slice(0, level), ...values.slice(level)];
    innermostLevel = values.findLastIndex((value) => value !== null);
    hasBody = false;
  }
  yield { text: text.slice(start), headings };
}
