"""Write YOLOX as an ONNX file or a Core ML package."""
