// The camera, as a playing video element.

const ERROR_REMEDIES = {
  NotAllowedError: "allow it in the browser's settings for this site",
  NotFoundError: "connect one, or choose an image",
};

/** Resolves to { drawable, close }, or rejects with an error that has a `remedy`. */
export async function openCamera({ onFrame, onEnded }) {
  if (!navigator.mediaDevices) {
    const remedy = "open this page over HTTPS or on localhost";
    throw Object.assign(new Error("it needs a secure context"), { remedy });
  }
  let track;
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { width: 1280 } });
    [track] = stream.getVideoTracks();
    const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
    await video.play();
    track.onended = onEnded;
    video.requestVideoFrameCallback(function handleFrame() {
      if (track.readyState !== "live") return;
      video.requestVideoFrameCallback(handleFrame);
      onFrame();
    });
    return { drawable: video, close: () => track.stop() };
  } catch (error) {
    track?.stop(); // otherwise the camera stays on, with no button to stop it
    const remedy = ERROR_REMEDIES[error.name] ?? "close other programs that use it";
    throw Object.assign(new Error(error.message), { remedy });
  }
}
